"""What Jupyter shows of dustgen's objects: a title, a table of facts, and perhaps a picture."""

import base64
import io
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE = 'style="text-align:left;vertical-align:top;padding:0.1em 1em 0.1em 0"'


def png(figure: "Figure") -> bytes:
    """The contents of a PNG file of a figure, at a size for the screen."""
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()


def card(title: str, facts: Iterable[tuple[str, str]], figure: "Figure | None" = None) -> str:
    """HTML for a `_repr_html_`. The title and the facts, (heading, line), stay plain text."""
    rows = [
        f"<tr><th {_STYLE}>{escape(heading)}</th><td {_STYLE}>{escape(line)}</td></tr>"
        for heading, line in facts
    ]
    picture = ""
    if figure is not None:
        encoded = base64.b64encode(png(figure)).decode()
        picture = f'<img src="data:image/png;base64,{encoded}" alt="" style="max-width:100%">'
    # Under these classes, MathJax leaves a user's dollar signs alone.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><strong>{escape(title)}</strong>'
        f"<table>{''.join(rows)}</table>{picture}</div>"
    )
