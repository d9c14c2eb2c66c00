"""The site that `make docs` builds. Its table of contents is index.md."""

import sys
from pathlib import Path

from dustgen import __version__

sys.path.insert(0, str(Path(__file__).parent / "_tools"))

project = "dustgen"
release = __version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
    "sphinx-mathjax-offline",
    "site_pages",
    "site_reference",
]
exclude_patterns = ["_build", "_tools"]

# Only the Markdown that GitHub renders too.
myst_enable_extensions = ["dollarmath"]
myst_dmath_allow_digits = False
myst_fence_as_directive = ["math"]
myst_heading_anchors = 4
smartquotes_action = "D"

default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"dustgen {release}"
html_static_path = ["_tools/static"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
copybutton_exclude = ".linenos, .gp"
