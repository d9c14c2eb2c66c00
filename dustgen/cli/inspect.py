"""`dustgen inspect`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from dustgen.cli.options import Inputs, reads_maps
from dustgen.errors import DustgenError

if TYPE_CHECKING:
    from dustgen.maps import Maps


@reads_maps
def inspect(
    inputs: Inputs,
    lmin: Annotated[float | None, typer.Option(metavar="L", help="The lowest multipole to use.")] = None,
    lmax: Annotated[float | None, typer.Option(metavar="L", help="The highest; by default the last resolved.")] = None,
) -> None:
    """Show what is understood of some maps, their mask, their usable scales and the cost of a realisation."""
    from dustgen.io import read_extras
    from dustgen.io.summary import row

    maps = inputs.read(need_convention=False)
    rows = [*_contents(maps)]
    if inputs.paths and len(inputs.paths) == 1 and (extras := read_extras(inputs.paths[0])):
        rows.append(("extras", f"{', '.join(extras)} (FILE[NAME] picks one)"))
    for name, text in rows:
        typer.echo(row(name, text))
    for name, text in _as_example(maps[0], lmin, lmax):
        typer.echo(row(name, text))


def _contents(maps: "Maps") -> Iterator[tuple[str, str]]:
    import numpy as np

    first = maps[0]
    for name in maps.fields:
        low, median, high = np.nanpercentile(first.field(name), [0, 50, 100])
        yield "values", f"{name} from {low:.4g} to {high:.4g}, median {median:.4g}"
    if maps.provenance:
        yield "origin", ", ".join(f"{key} {value}"[:200] for key, value in maps.provenance.items())


def _as_example(maps: "Maps", lmin: float | None, lmax: float | None) -> Iterator[tuple[str, str]]:
    if maps.healpix:
        yield "example", "a whole sphere can be separated; to generate or validate, cut a --patch LON,LAT,SIZE"
        return
    from dustgen.maps.domain import Domain
    from dustgen.stats.cautions import cautions
    from dustgen.stats.scales import resolved_scales

    try:
        domain = Domain.of(maps)
        found = " (found from the maps; --periodic or --open overrides)" * (maps.periodic is None)
        yield "edges", ("periodic" if domain.periodic else "open") + found
        scales = resolved_scales(maps, lmin, lmax, domain=domain)
        yield "scales", str(scales)
        for caution in cautions(maps, domain, scales):
            yield "caution", str(caution)
    except DustgenError as error:
        if lmin is not None or lmax is not None:
            raise
        yield "caution", f"these maps cannot serve as an example: {error}"
