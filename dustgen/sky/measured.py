"""Measured bandpasses in place of an instrument's nominal ones."""

import glob
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.sky.bands import Band, conversion
from dustgen.sky.instruments import Channel, Instrument, measured_band

FURTHEST = 0.15
"""A bandpass belongs to a band if it is centred within this share of the band's frequency."""
HIGHEST_CMB = 500.0
"""GHz. Below this, depths are quoted in µK_CMB, and stay the same in that unit."""


def with_bandpasses(instrument: Instrument, given: Any) -> Instrument:
    """An instrument in which each of some files is the bandpass of the band that it is centred on.

    `given` is a list of files, a pattern with *, or a folder. Of a folder's files, those with
    "bandpass" in their names are taken, or else all.
    """
    channels = list(instrument.channels)
    taken: dict[int, Path] = {}
    for path in _files(given):
        centre = measured_band(path).freq
        distance = abs(np.log(np.divide(instrument.freqs, centre)))
        index = int(distance.argmin())
        if distance[index] > FURTHEST:
            raise DustgenError(
                f"{path} is centred on {centre:.4g} GHz, where {instrument.name} has no band: "
                "leave it out"
            )
        nominal = channels[index].band
        if index in taken:
            raise DustgenError(
                f"{taken[index]} and {path} are both nearest to {nominal.freq:g} GHz: give one, or "
                "name each band's bandpass in an instrument file"
            )
        taken[index] = path
        band = measured_band(path, nominal.freq, nominal.response)
        channels[index] = _with_band(channels[index], band)
    return replace(instrument, channels=tuple(channels))


def _files(given: Any) -> list[Path]:
    items = given.split(",") if isinstance(given, str) else given
    files: list[Path] = []
    for item in items if isinstance(items, list | tuple) else [items]:
        path = Path(os.path.expanduser(str(item)))
        if path.is_dir():
            every = sorted(one for one in path.glob("[!.]*") if one.is_file())
            found = [one for one in every if "bandpass" in one.name.lower()] or every
        else:
            found = sorted(map(Path, glob.glob(str(path)))) if "*" in str(path) else [path]
        if not found:
            raise DustgenError(f"{item} holds no bandpass: give a folder of them, or their files")
        files += found
    return files


def _with_band(channel: Channel, band: Band) -> Channel:
    old, new = conversion([channel.band, band], "uK_CMB", "uK_RJ")
    factor = new / old if band.freq < HIGHEST_CMB else 1.0
    depth_i, depth_p = (depth and depth * factor for depth in (channel.depth_i, channel.depth_p))
    return replace(channel, band=band, depth_i=depth_i, depth_p=depth_p)
