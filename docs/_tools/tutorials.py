"""Run tutorials as Jupyter would, and renew their pictures and printed output.

    python docs/_tools/tutorials.py [NAME ...]

A tutorial is Markdown whose `python` blocks are cells. A `text` block right after a cell holds
what it prints, and an image right after that is the figure on the cell's last line.
"""

import ast
import contextlib
import io
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from unittest import mock

FOLDER = Path(__file__).resolve().parents[1] / "tutorials"
CELL = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<printed>.*?)^```\n)?"
    r"(?:\n!\[[^\]]*\]\((?P<picture>[^)]+)\)\n)?",
    re.MULTILINE | re.DOTALL,
)


def run(page: Path, sizes: Mapping[str, object]) -> Iterator[tuple[re.Match[str], str, object]]:
    """Each cell, what it prints, and its last value. `sizes` replace values of the first cell."""
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for number, cell in enumerate(CELL.finditer(text)):
        # So that a traceback gives the page's own lines.
        code = ast.parse("\n" * text.count("\n", 0, cell.start("code")) + cell["code"])
        last = code.body.pop().value if isinstance(code.body[-1], ast.Expr) else None
        show = mock.patch("matplotlib.pyplot.show", current_figure)
        with show, contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page, "exec"), names)
            value = last and eval(compile(ast.Expression(last), page, "eval"), names)
        if number == 0:
            assert sizes.keys() <= names.keys(), f"{page.name} has other sizes"
            names |= sizes
        yield cell, printed.getvalue(), value


def current_figure() -> object:
    """In place of `plt.show`: the figure that it would show."""
    import matplotlib.pyplot as plt

    figure = plt.gcf()
    plt.close(figure)
    return figure


def renew(page: Path) -> None:
    """Run a tutorial at its own sizes in an empty folder, and keep what it shows."""
    text, outputs = page.read_text(encoding="utf-8"), []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for cell, printed, value in run(page, {}):
            if cell["picture"]:
                save_small(value, page.parent / cell["picture"])
            if cell["printed"] is not None:
                outputs.append((*cell.span("printed"), printed.strip("\n") + "\n"))
    for start, end, printed in reversed(outputs):
        text = text[:start] + printed + text[end:]
    page.write_text(text, encoding="utf-8")


def save_small(figure, path: Path) -> None:
    """Write a figure as a PNG of 128 colours, which is a quarter of the size."""
    from PIL import Image

    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=min(110, 950 / figure.get_figwidth()))
    picture = Image.open(file).convert("RGB")
    picture.quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=20).save(path, optimize=True)


def as_notebook(page: Path) -> str:
    """The JSON of an .ipynb file. It stands alone, so links into the manual become text."""
    text, cells, end = page.read_text(encoding="utf-8"), [], 0

    def add_prose(prose: str) -> None:
        prose = re.sub(r"\[([^\[\]]*)\]\((?!https?:)[^)]*\)", r"\1", prose).strip()
        if prose:
            cells.append({"cell_type": "markdown", "source": prose})

    for cell in CELL.finditer(text):
        add_prose(text[end : cell.start()])
        code = {"cell_type": "code", "source": cell["code"].strip()}
        cells.append(code | {"execution_count": None, "outputs": []})
        end = cell.end()
    add_prose(text[end:])
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {
        "cells": [cell | {"id": str(number), "metadata": {}} for number, cell in enumerate(cells)],
        "metadata": {"kernelspec": kernel},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    return json.dumps(notebook, indent=1, ensure_ascii=False)


if __name__ == "__main__":
    for tutorial in [FOLDER / f"{name}.md" for name in sys.argv[1:]] or sorted(FOLDER.glob("*.md")):
        clock, processor = time.perf_counter(), time.process_time()
        renew(tutorial)
        clock, processor = time.perf_counter() - clock, time.process_time() - processor
        print(f"{tutorial.name}: {clock:.0f} s, and {processor:.0f} s of processor time")
