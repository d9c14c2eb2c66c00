"""The random part of a Galaxy, which no parameter changes."""

import math
import os
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import h5py
import numpy as np
import torch

from dustgen.errors import DustgenError
from dustgen.io import atomic_output, check_output
from dustgen.io.output import HDF5_SUFFIXES, PathLike
from dustgen.runtime import Progress
from dustgen.synthesis.fitting import Fit
from dustgen.synthesis.model_file import read_model, unpack
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.grids import Region
from dustgen.synthesis.sphere.resolution import FWHM, gaussian
from dustgen.synthesis.sphere.sky import LEAST_NSIDE, SkySampler
from dustgen.synthesis.sphere.sweeps import SkyTexture
from dustgen.synthesis.sphere.tile_model import HIGHEST
from dustgen.version import __version__

DATA = Path(__file__).parent / "data"
FORMAT, FORMAT_VERSION = b"dustgen galaxy realisation", 1
BINS_PER_OCTAVE = 6
COARSEST_EVENED, REGION, WAVELENGTHS = 32, math.radians(5), 3
"""The multipole of the first octave, and the least FWHM of a region, as an angle and in waves."""


@dataclass(frozen=True, eq=False)
class Realisation:
    """The texture of one sky. `Galaxy.realisation` draws it, and `Galaxy.dust` makes dust of it.

    Attributes
    ----------
    seed, number
        Which sky it is.
    nside
        Its resolution.
    texture
        The harmonic coefficients (3, ℓm) of log I and of the E and B of P/I, with C_ℓ = 1.
    kept
        The pixels of the footprint, (pixel,) in RING order, or None for the whole sky.
    """

    seed: int
    number: int
    nside: int
    texture: np.ndarray
    kept: np.ndarray | None = None

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the realisation.

        Parameters
        ----------
        path
            An HDF5 file, which ends in .h5 or .hdf5.
        overwrite
            Whether to replace a file that exists.
        """
        check_output(path, overwrite, HDF5_SUFFIXES)
        with (
            atomic_output(path, overwrite) as temporary,
            temporary.open("w+b") as raw,
            h5py.File(raw, "w") as file,
        ):
            file.attrs.update(format=np.bytes_(FORMAT), format_version=FORMAT_VERSION)
            file.attrs.update(dustgen_version=np.bytes_(__version__), nside=self.nside)
            # As text, since a seed may have any number of digits.
            file.attrs.update(seed=np.bytes_(str(self.seed)), number=np.bytes_(str(self.number)))
            file.create_dataset("texture", data=self.texture, fletcher32=True)
            if self.kept is not None:
                file.create_dataset("kept", data=self.kept, compression="gzip", fletcher32=True)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """A realisation that `save` wrote.

        Parameters
        ----------
        path
            An HDF5 file.

        Returns
        -------
        Realisation
        """
        if not os.path.isfile(os.path.expanduser(path)):
            raise DustgenError(f"{path}: there is no such file")
        try:
            with h5py.File(os.path.expanduser(path), "r", locking=False) as file:
                return cls._read(file)
        except DustgenError as error:
            raise DustgenError(f"{path}: {error}") from None
        # HDF5 raises almost every type of exception on damaged files.
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise DustgenError(
                f"{path}: the file is damaged, or is not a realisation of the Galaxy ({cause})"
            ) from None

    @classmethod
    def _read(cls, file: h5py.File) -> Self:
        if not np.array_equal(file.attrs.get("format"), FORMAT):
            raise DustgenError("this is not a realisation of the Galaxy: give one that it saved")
        if file.attrs["format_version"] > FORMAT_VERSION:
            raise DustgenError(
                f"the realisation has format version {file.attrs['format_version']}, and dustgen "
                f"{__version__} reads up to version {FORMAT_VERSION}: upgrade dustgen"
            )
        seed, number, nside = (int(file.attrs[name]) for name in ("seed", "number", "nside"))
        lmax = harmonics_at(nside).lmax
        if file["texture"].shape != (3, (lmax + 1) * (lmax + 2) // 2):
            raise DustgenError(f"its texture is not that of nside {nside}: draw it again")
        kept = file["kept"][()] if "kept" in file else None
        return cls(seed, number, nside, file["texture"][()], kept)


def full_power(nside: int) -> int:
    """The multipole up to which a sky has all its power."""
    return 2 * max(nside, LEAST_NSIDE)


def harmonics_at(nside: int) -> ChannelHarmonics:
    """The transforms of a texture."""
    return ChannelHarmonics(int(math.pi / (HIGHEST / full_power(nside))), 3, ((1, 2),))


def draw_texture(
    key: tuple[int, int],
    nside: int,
    region: Region | None,
    iterations: int | None,
    device: torch.device,
    progress: Progress | None,
) -> np.ndarray:
    """The white texture of a seed and a number. It is refined only within the region."""
    sampler = _sampler(max(nside, LEAST_NSIDE), device)
    settings = sampler.settings
    if iterations is not None:
        settings = replace(settings, iterations=iterations)
    texture = SkyTexture(sampler.model, settings, sampler.texture.shape, sampler.flat_pixel, region)
    return evened(whitened(texture.draw(*key, progress)[0], texture.harmonics), texture.harmonics)


def evened(white: np.ndarray, harmonics: ChannelHarmonics) -> np.ndarray:
    """A white texture whose octaves are as strong in each wide region as in any other.

    The real sky's local strengths say how regions differ, and the texture's own would add to that.
    """
    ell, result = np.arange(harmonics.lmax + 1), np.zeros_like(white)
    octaves = np.log2(ell.clip(COARSEST_EVENED) / COARSEST_EVENED)
    powers = ChannelHarmonics(min(harmonics.lmax, 100), 2, (), harmonics.lmax)
    for octave in range(math.ceil(octaves[-1]) + 1):
        maps = harmonics.to_grid(harmonics.filtered(white, (1 - abs(octaves - octave)).clip(0)))
        width = max(REGION, WAVELENGTHS * 2 * math.pi / (COARSEST_EVENED * 2**octave))
        squares = np.stack([maps[0] ** 2, maps[1] ** 2 + maps[2] ** 2])
        beam = gaussian(ell[: powers.lmax + 1], width / FWHM)
        local = powers.to_grid(powers.filtered(powers.from_grid(squares), beam))
        local /= powers.mean(squares).astype(np.float32)[:, None, None]
        result += harmonics.from_grid(maps / np.sqrt(local.clip(0.05))[[0, 1, 1]])
    return whitened(result, harmonics)


def whitened(alm: np.ndarray, harmonics: ChannelHarmonics) -> np.ndarray:
    """Coefficients (row, ℓm) over the root of their own smoothed spectra."""
    lmax = harmonics.lmax
    steps = np.geomspace(8, lmax + 1, round(BINS_PER_OCTAVE * math.log2(lmax / 8)))
    edges = np.unique([2, 4, *steps.round().astype(int)])
    ell = np.arange(lmax + 1).clip(1)
    centres = np.add.reduceat(np.log(ell), edges[:-1]) / np.diff(edges)
    gains = []
    for row in alm:
        # ℓ³ C_ℓ changes little within a bin.
        level = np.add.reduceat(harmonics.spectrum(row, row) * ell**3.0, edges[:-1])
        level = np.interp(np.log(ell), centres, np.log(level / np.diff(edges) + 1e-30))
        gains.append(np.exp(-level / 2) * ell**1.5 * (ell > 1))
    return harmonics.filtered(alm, np.array(gains))


@lru_cache(maxsize=1)
def _sampler(nside: int, device: torch.device) -> SkySampler:
    """That of the packaged model. It takes seconds to set up."""
    fitted = unpack(read_model(DATA / "texture.h5"), device)
    settings = ModelSettings.of(fitted.settings).resolved(1, conditional=False)
    return SkySampler(Fit(fitted, None), settings, nside)
