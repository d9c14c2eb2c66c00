"""Users' text files: TOML, and tables of a response or a spectrum against frequency."""

import csv
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from dustgen.errors import DustgenError

NUMBER = re.compile(r"[-+]?[\d.][\d.eE+-]*")


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file's contents."""
    try:
        return tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise DustgenError(f"{path} is not valid TOML: {error}") from None


def read_columns(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The first two columns of a text table, or of a FITS table, whose HDU is named as in "FILE.fits[NAME]"."""
    if match := re.fullmatch(r"(.*\.fits(?:\.gz)?)(?:\[(.+)\])?", str(path), re.IGNORECASE):
        return _fits_columns(match[1], match[2] or "1")
    rows: list[list[float]] = []
    lines = enumerate(_read_text(path).splitlines(), 1)
    filled = [(number, line, cells) for number, line in lines if (cells := _cells(line.partition("#")[0]))]
    # Titles and then column names may come first, but no line that looks like a damaged row is passed over.
    start = next((i for i, (_, _, cells) in enumerate(filled) if NUMBER.fullmatch(cells[0])), len(filled))
    if start and any(map(NUMBER.fullmatch, filled[start - 1][2][1:2])):
        start -= 1
    for number, line, cells in filled[start:]:
        try:
            rows.append([float(cells[0]), float(cells[1])])
        except (ValueError, IndexError):
            raise DustgenError(f"{path}, line {number}: expected two numbers, not {line.strip()!r}") from None
    if len(rows) < 2:
        raise DustgenError(f"{path} has {len(rows)} rows of numbers: expected two columns and at least two rows")
    first, second = np.transpose(rows)
    return first, second


def _cells(line: str) -> list[str]:
    """A line's cells, without empty ones before the first. Between semicolons or tabs, a comma is a decimal mark."""
    line = unicodedata.normalize("NFKC", line).strip().replace("−", "-")
    delimiter = next((mark for mark in ";\t," if mark in line), " ")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    cells = [cell.strip().replace(",", ".") for cell in cells if cell.strip() or delimiter != "\t"]
    return cells[next((i for i, cell in enumerate(cells) if cell), len(cells)) :]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DustgenError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise DustgenError(f"cannot read {path}: {error.strerror}") from None


def _fits_columns(path: str, hdu: str) -> tuple[np.ndarray, np.ndarray]:
    from astropy.io import fits

    try:
        table = fits.getdata(path, int(hdu) if hdu.isdigit() else hdu)
        return np.array(table.field(0), float).ravel(), np.array(table.field(1), float).ravel()
    except (OSError, LookupError, AttributeError, ValueError) as error:
        raise DustgenError(f"cannot read two columns from HDU {hdu} of {path}: {error}") from None
