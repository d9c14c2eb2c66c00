"""`dustgen inspect`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer

from dustgen.cli.modelling import explain, model_path
from dustgen.cli.options import Inputs, Lmax, Lmin, reads_maps
from dustgen.errors import DustgenError

if TYPE_CHECKING:
    from dustgen.maps import Maps


@reads_maps
def inspect(
    inputs: Inputs,
    lmin: Lmin = None,
    lmax: Lmax = None,
) -> None:
    """Show what is understood of maps or of a model: usable scales, and a realisation's cost."""
    from dustgen.memory import reused_memory

    saved = model_path(inputs)
    with reused_memory():
        if saved:
            _show_model(saved, lmin, lmax)
        else:
            _show_maps(inputs, lmin, lmax)


def _show_maps(inputs: Inputs, lmin: float | None, lmax: float | None) -> None:
    from dustgen.io import read_extras
    from dustgen.io.summary import row

    maps = inputs.read(need_convention=False)
    for name, text in _contents(maps):
        typer.echo(row(name, text))
    extras = read_extras(inputs.paths[0]) if inputs.paths and len(inputs.paths) == 1 else {}
    if extras:
        typer.echo(row("extras", f"{', '.join(extras)} (FILE[NAME] picks one)"))
    _show_as_example(maps[0], lmin, lmax)


def _contents(maps: "Maps") -> Iterator[tuple[str, str]]:
    import numpy as np

    first = maps[0]
    for name in maps.fields:
        low, median, high = np.nanpercentile(first.field(name), [0, 50, 100])
        yield "values", f"{name} from {low:.4g} to {high:.4g}, median {median:.4g}"
    if maps.provenance:
        yield "origin", ", ".join(f"{key} {value}"[:200] for key, value in maps.provenance.items())


def _show_model(path: str, lmin: float | None, lmax: float | None) -> None:
    import numpy as np

    from dustgen.io import describe
    from dustgen.io.summary import row
    from dustgen.synthesis import Model

    scales: dict[str, Any] = {"lmin": lmin, "lmax": lmax}
    model = Model.load(path, **{name: ell for name, ell in scales.items() if ell is not None})
    blank = np.zeros((1, *model.template.sizes[1:]), np.float32)
    typer.echo(f"A model of maps like these:\n{describe(model.template.replace(data=blank))}")
    typer.echo(row("cost", str(model.cost)))
    explain(model, None)


def _show_as_example(maps: "Maps", lmin: float | None, lmax: float | None) -> None:
    from dustgen.io.summary import row

    if maps.healpix:
        advice = "for flat realisations of one region, cut a --patch LON,LAT,SIZE"
        typer.echo(row("example", f"a whole sky gives new skies with its large scales; {advice}"))
        return
    from dustgen.synthesis.cost import estimate_cost
    from dustgen.synthesis.description import preview

    typer.echo(row("cost", str(estimate_cost(maps))))
    try:
        # Nothing that is shown depends on the convention of Q and U.
        rows = preview(maps.replace(convention=None), lmin, lmax)
    except DustgenError as error:
        if lmin is not None or lmax is not None:
            raise
        rows = [("caution", f"these maps cannot serve as an example: {error}")]
    for heading, text in rows:
        typer.echo(row(heading, text))
