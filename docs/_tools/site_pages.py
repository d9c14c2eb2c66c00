"""Turns the repository's Markdown into the site's pages.

The README becomes the front page, and the lists of index.md its sidebar. Links to files outside
docs/ are led to their pages on the site, and each tutorial gets a notebook to download.
"""

import os
import re
from pathlib import Path

from sphinx.application import Sphinx
from tutorials import FOLDER, as_notebook

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
GENERATED = DOCS / "generated"

PAGE_OF = {
    ROOT / "README.md": DOCS / "index.md",
    ROOT / "CHANGELOG.md": GENERATED / "changelog.md",
    ROOT / "LICENSE": GENERATED / "licence.md",
}
CODE_OR_LINK = re.compile(
    r"^```.*?^```$|\$\$.*?\$\$|`[^`\n]*`|\[((?:[^\[\]`]|`[^`]*`)*)\]\((?!\w+:)([^)#\s]+)(#[^)]*)?\)",
    re.MULTILINE | re.DOTALL,
)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("config-inited", write_pages)
    app.connect("source-read", adapt)
    return {"parallel_read_safe": True}


def write(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def write_pages(app: Sphinx, config: object) -> None:
    changelog, licence = ROOT / "CHANGELOG.md", ROOT / "LICENSE"
    write(PAGE_OF[changelog], relinked(read(changelog), ROOT, GENERATED))
    write(PAGE_OF[licence], f"# Licence\n\n```text\n{read(licence)}```\n")
    for page in FOLDER.glob("*.md"):
        write(GENERATED / f"{page.stem}.ipynb", as_notebook(page))


def adapt(app: Sphinx, name: str, source: list[str]) -> None:
    """Change the text of a page as Sphinx reads it."""
    page = Path(app.env.doc2path(name))
    if name == "index":
        source[0] = relinked(read(ROOT / "README.md"), ROOT, DOCS) + sidebar(source[0])
    elif page.parent != GENERATED:
        source[0] = relinked(source[0], page.parent, page.parent)
    if page.parent == FOLDER:
        download = f"[Download this tutorial as a notebook](../generated/{page.stem}.ipynb)"
        source[0] = source[0].replace("\n", f"\n\n{download}\n", 1)


def relinked(text: str, old: Path, new: Path) -> str:
    """Markdown from the folder `old`, with links that work from the folder `new` of the site.

    Sphinx offers any other file as a download. A folder cannot be one, so its link becomes text.
    """

    def link(match: re.Match[str]) -> str:
        label, path, anchor = match.groups("")
        if not path:
            return match[0]
        target = (old / path).resolve()
        if target.is_dir():
            return label
        return f"[{label}]({os.path.relpath(PAGE_OF.get(target, target), new)}{anchor})"

    return CODE_OR_LINK.sub(link, text)


def sidebar(contents: str) -> str:
    """A toctree for each heading of index.md, and a last one for any page that it does not list."""
    groups = {}
    for section in relinked(contents, DOCS, DOCS).split("\n## ")[1:]:
        groups[section.partition("\n")[0]] = re.findall(r"^- \[(.*?)\]\((.*?)\)", section, re.M)
    listed = {DOCS / path for entries in groups.values() for _, path in entries}
    others = {*DOCS.glob("*.md"), *FOLDER.glob("*.md")} - listed - {DOCS / "index.md"}

    lines = {name: [f"{title} <{path}>" for title, path in group] for name, group in groups.items()}
    lines["Other pages"] = sorted(page.relative_to(DOCS).as_posix() for page in others)
    return "".join(toctree(entries, caption) for caption, entries in lines.items() if entries)


def toctree(entries: list[str], caption: str) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *entries, "```", ""])
