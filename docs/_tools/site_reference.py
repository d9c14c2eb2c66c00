"""Writes the reference: a page for each package, from its `__all__`, and one of the commands."""

import contextlib
import inspect
import io
import re
from importlib import import_module
from types import ModuleType

from site_pages import GENERATED, write
from sphinx.application import Sphinx

import dustgen
from dustgen.cli.app import COMMANDS, main

SUBPACKAGES = ("inference.likelihood", "pysm", "separation.counts", "stats.bandpowers")
"""Those that are public, though `dir(dustgen)` does not list them."""
MARKUP = re.compile(r"(?P<code>`[^`]+`)(?P<joined>(?=[\w(\[]))?|^\*+\w+$|(?P<sign>[|*]|_\b)", re.M)
"""Code, which may run on as in `Band`s; an argument such as **options; or a sign in a formula."""


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("config-inited", write_pages)
    app.connect("source-read", list_pages)
    app.connect("autodoc-process-docstring", as_rest, priority=400)
    return {"parallel_read_safe": True}


def packages() -> list[ModuleType]:
    names = [name for name in dir(dustgen) if inspect.ismodule(getattr(dustgen, name))]
    return [dustgen, *(import_module(f"dustgen.{name}") for name in sorted({*names, *SUBPACKAGES}))]


def write_pages(app: Sphinx, config: object) -> None:
    for package in packages():
        write(GENERATED / f"{package.__name__}.rst", package_page(package))
    helps = [f"## dustgen {name}\n\n```text\n{help_of(name)}```\n" for name in COMMANDS]
    write(GENERATED / "commands.md", "\n".join(["# Commands\n", *helps]))


def package_page(package: ModuleType) -> str:
    """Its functions and classes, but for those that the page of `dustgen` itself has."""
    title = package.__name__
    lines = [title, "=" * len(title), "", f".. automodule:: {title}", ""]
    for name in sorted(package.__all__, key=str.lower):
        member = getattr(package, name)
        if package is not dustgen and member is getattr(dustgen, name, None):
            continue
        if inspect.isclass(member):
            inherited = "   :inherited-members: tuple, BaseException, Model"
            lines += [f".. autoclass:: {name}", "   :members:", inherited, ""]
        elif callable(member):
            lines += [f".. autofunction:: {name}", ""]
    return "\n".join(lines)


def help_of(command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([command, "--help"])
    return printed.getvalue()


def list_pages(app: Sphinx, name: str, source: list[str]) -> None:
    """The reference hangs from api.md."""
    if name == "api":
        pages = [f"generated/{package.__name__}" for package in packages()] + ["generated/commands"]
        source[0] += "\n".join(["", "## Reference", "```{toctree}", ":maxdepth: 1", *pages, "```"])


def as_rest(app: Sphinx, kind: str, name: str, member: object, options, lines: list[str]) -> None:
    """Our docstrings are plain text: backticks mark code, and indented formulas stand apart."""
    paragraphs = []
    for paragraph in "\n".join(lines).split("\n\n"):
        is_formula = paragraph.startswith(" ") and not any("\n---" in text for text in paragraphs)
        paragraphs.append(f"::\n\n{paragraph}" if is_formula else MARKUP.sub(escaped, paragraph))
    lines[:] = "\n\n".join(paragraphs).split("\n")


def escaped(match: re.Match[str]) -> str:
    if match["sign"]:
        return f"\\{match['sign']}"
    return f"{match['code']}\\ " if match["joined"] is not None else match[0]
