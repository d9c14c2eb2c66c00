"""The manual's examples run, page by page in an empty folder, and its links lead somewhere."""

import inspect
import json
import re
import shlex
from pathlib import Path

import pytest
import tutorials
from matplotlib.figure import Figure

import dustgen
from dustgen.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = sorted(tutorials.FOLDER.glob("*.md"))
SMALL = {
    "own_map": {"SIZE": 48, "COUNT": 2},
    "whole_sky": {"NSIDE": 32},
    "survey": {"NSIDE": 32, "DRAWS": 1000},
    "inference": {"SKIES": 2, "SIMULATIONS": 200, "TESTS": 4},
    "loss": {"SIZE": 64, "STEPS": 3},
}
"""In place of the sizes in each tutorial's first cell. Every other line runs as it is written."""
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":
            padding = "\n" * text.count(
                "\n", 0, block.start(2)
            )  # so that a traceback gives the page's own lines
            exec(compile(padding + code, str(page), "exec"), names)
        elif language == "sh":
            for line in code.splitlines():
                if line.startswith("dustgen "):
                    assert main(shlex.split(line, comments=True)[1:]) == 0, line


@pytest.mark.parametrize("page", PAGES + TUTORIALS, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_tutorials_run_at_small_sizes(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = list(tutorials.run(page, SMALL[page.stem]))
    for cell, printed, value in cells:
        assert bool(cell["printed"]) == bool(printed.strip()), cell["code"]
        assert bool(cell["picture"]) == isinstance(value, Figure), cell["code"]
    notebook = json.loads(tutorials.as_notebook(page))
    code = [cell["source"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert code == [cell["code"].strip() for cell, _, _ in cells]
    assert len(code) == page.read_text(encoding="utf-8").count("```python")


def test_every_public_name_has_a_docstring_for_the_reference():
    modules = [getattr(dustgen, name) for name in dir(dustgen)]
    for package in filter(inspect.ismodule, [dustgen, *modules]):
        for name in package.__all__:
            member = getattr(package, name)
            assert not callable(member) or member.__doc__, f"{package.__name__}.{name}"
