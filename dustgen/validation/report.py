"""The result of a validation: its verdict, numbers and figures, as text, JSON and HTML."""

import base64
import html
import io
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.output import PathLike, atomic_output, check_output
from dustgen.stats.cautions import Caution
from dustgen.validation.kinds import FIGURES
from dustgen.validation.verdict import Comparison, Row
from dustgen.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
HTML_SUFFIXES = (".html", ".htm")
JSON_SUFFIXES = (".json",)
HEADINGS = ("row", "result", "deviation", "limit", "Gaussian field", "worst case")
CAUSES = {
    "small": "there are too few pixels",
    "inhomogeneous": "the example is far from homogeneous",
    "bright": "a few pixels dominate the example",
}


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """How some realisations compare with their example.

    Attributes
    ----------
    rows, control
        The lines of the verdict, and the same for a Gaussian field with the example's spectra.
    comparisons
        Every curve that was measured.
    cautions
        What is wrong with the example itself. With any, the verdict cannot be a pass.
    facts
        What was compared, and how, in words.
    pictures
        The maps on show, (y, x), by source and then by name.
    pixel_size
        The example's, in arcmin, or None.
    signed
        The names of the pictures that take a diverging colour scale.
    skies
        The same as `pictures`, for whole skies: HEALPix maps in RING order.
    """

    rows: list[Row]
    control: list[Row]
    comparisons: list[Comparison]
    cautions: list[Caution]
    facts: dict[str, str]
    pictures: dict[str, dict[str, np.ndarray]]
    pixel_size: float | None
    signed: set[str]
    skies: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)

    @property
    def failed(self) -> list[str]:
        """The names of the rows that fail."""
        return [row.name for row in self.rows if not row.passed]

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        """A fail if any row fails; otherwise inconclusive if there is a caution, or a pass."""
        if self.failed:
            return "fail"
        return "inconclusive" if self.cautions else "pass"

    @property
    def passed(self) -> bool:
        """Whether the verdict is a pass."""
        return self.verdict == "pass"

    @property
    def reason(self) -> str:
        """The verdict, in a sentence."""
        cause = " and ".join(CAUSES[caution.kind] for caution in self.cautions)
        if self.failed:
            found = f"{len(self.failed)} of {len(self.rows)} rows fail: {', '.join(self.failed)}."
            return f"{found} A likely cause is that {cause}." if cause else found
        if cause:
            return f"No row fails, but that proves little, because {cause}."
        found = (
            "The realisations agree with the example within its sampling error "
            f"in all {len(self.rows)} rows."
        )
        if all(row.passed for row in self.control):
            found += (
                " So does one Gaussian field with its spectra, so this says little about structure."
            )
        return found

    def table(self) -> list[tuple[str, ...]]:
        """The rows as text.

        Returns
        -------
        list of tuple of str
            A line of headings, and then the cells of each row.
        """

        def written(number: float, row: Row) -> str:
            return f"{number:.1f}{row.unit}" if row.unit else f"{number:.2f}"

        control = {}
        for row in self.control:
            control[row.name] = written(row.value, row) + ("" if row.passed else " (fails)")

        lines: list[tuple[str, ...]] = [HEADINGS]
        for row in self.rows:
            result = "pass" if row.passed else "FAIL"
            value, limit = written(row.value, row), written(row.limit, row)
            lines.append((row.name, result, value, limit, control.get(row.name, ""), row.worst))
        return lines

    def summary(self) -> str:
        """The report for a terminal.

        Returns
        -------
        str
            The facts, the table, the cautions and the verdict.
        """
        facts = [f"{name:<10} {fact}" for name, fact in self.facts.items()]
        cells = self.table()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        verdict = f"{self.verdict.upper()}. {self.reason}"
        return "\n".join([*facts, "", *table, "", *map(str, self.cautions), verdict])

    def __repr__(self) -> str:
        return self.summary()

    def to_dict(self) -> dict[str, Any]:
        """Everything but the maps and the joint histograms, as JSON holds it.

        Returns
        -------
        dict
            With `passed`, `verdict`, `rows` and `curves` among its keys. Numbers that are not
            finite become None.
        """
        return {
            "format_version": FORMAT_VERSION,
            "dustgen_version": __version__,
            "passed": self.passed,
            "verdict": self.verdict,
            "reason": self.reason,
            "failed": self.failed,
            "cautions": [vars(caution) for caution in self.cautions],
            "facts": self.facts,
            "rows": [_row_record(row) for row in self.rows],
            "gaussian_rows": [_row_record(row) for row in self.control],
            "curves": [_curve_record(c) for c in self.comparisons if c.kind.form != "joint"],
        }

    @property
    def figures(self) -> list[str]:
        """The names that `figure` takes."""
        drawn = {"maps", *(comparison.kind.figure for comparison in self.comparisons)}
        drawn |= {"skies"} if self.skies else set()
        return [name for name in FIGURES if name in drawn]

    def figure(self, name: str) -> "Figure":
        """Draw one figure of the report.

        Parameters
        ----------
        name
            One of `figures`.

        Returns
        -------
        matplotlib.figure.Figure
            To restyle, or to save with `savefig`.
        """
        from dustgen.validation.figures import draw_curves, draw_maps

        if name not in self.figures:
            raise DustgenError(
                f"the report has no figure {name!r}: choose from {', '.join(self.figures)}"
            )
        if name == "skies":
            return draw_maps(self.skies, self.signed, is_sky=True)
        if name == "maps":
            return draw_maps(self.pictures, self.signed)
        return draw_curves([c for c in self.comparisons if c.kind.figure == name], self.pixel_size)

    def to_html(self) -> str:
        """The report as a web page.

        Returns
        -------
        str
            HTML that holds its figures, and needs no other file.
        """
        from jinja2 import Environment, FileSystemLoader

        environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
        template = environment.get_template("report.html")
        figures = [self._section(name) for name in self.figures]
        return template.render(report=self, figures=figures, version=__version__)

    def _section(self, name: str) -> dict[str, Any]:
        """What the page needs to show one figure."""
        extension, media_type = ("png", "png") if name in ("skies", "maps") else ("svg", "svg+xml")
        figure = self.figure(name)
        file = io.BytesIO()
        figure.savefig(file, format=extension, metadata={"Creator": None})
        title, caption = FIGURES[name]
        return {
            "name": name,
            "title": title,
            "caption": caption,
            "extension": extension,
            "url": f"data:image/{media_type};base64,{base64.b64encode(file.getvalue()).decode()}",
            "width": round(110 * figure.get_figwidth()),
        }

    def _repr_html_(self) -> str:
        page = html.escape(self.to_html())
        return f'<iframe srcdoc="{page}" style="width:100%;height:45em;border:0"></iframe>'

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the report to a file.

        Parameters
        ----------
        path
            A name that ends in .html or .json.
        overwrite
            Whether to replace a file that exists.
        """
        path = check_output(path, overwrite, HTML_SUFFIXES + JSON_SUFFIXES)
        if path.suffix.lower() in JSON_SUFFIXES:
            text = json.dumps(self.to_dict(), allow_nan=False)
        else:
            text = self.to_html()
        with atomic_output(path, overwrite) as temporary:
            temporary.write_text(text, encoding="utf-8")


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _row_record(row: Row) -> dict[str, Any]:
    return vars(row) | {"value": _finite(row.value), "passed": row.passed}


def _curve_record(c: Comparison) -> dict[str, Any]:
    with np.errstate(invalid="ignore"):
        arrays = {
            "x": c.x,
            "example": c.example,
            "error": c.error,
            "mean": c.samples.mean(0),
            "scatter": c.samples.std(0),
            "gaussian": c.gaussian,
        }
    return {
        "statistic": c.kind.name,
        "label": c.label,
        "row": c.kind.row or None,
        "form": c.kind.form,
        **{name: list(map(_finite, values.tolist())) for name, values in arrays.items()},
        "judged": c.judged.tolist(),
    }
