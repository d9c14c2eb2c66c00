"""The examples as a model learns them: one at a time, and without their noise."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dustgen.errors import DustgenError
from dustgen.maps import Maps
from dustgen.maps.domain import Domain
from dustgen.synthesis.examples import each_example, example_sets
from dustgen.synthesis.noisy import without_noise
from dustgen.synthesis.settings import ModelSettings


def flat_examples(
    example: Maps | Sequence[Maps], halves: Sequence[Maps] | None, device: torch.device
) -> tuple[list[Maps], dict[str, Any]]:
    """The flat examples, which of whole skies are tiles, and what a `FittedModel` keeps of those.

    Of several skies, the first gives the grid and the large scales.
    """
    sets: list[Any] = list(example) if isinstance(example, list | tuple) else [example]
    if not sets or not all(isinstance(maps, Maps) and maps.healpix and len(maps) for maps in sets):
        return example_sets(example), {}
    if halves is not None:
        raise DustgenError("halves are for a flat example: leave them out, or cut a --patch")
    # Flat examples are spared the libraries that the sphere needs.
    from dustgen.synthesis.sphere.example import split_sky

    tiles, large_scales, digest = [], [], hashlib.sha256()
    for sky in (maps[index] for maps in sets for index in range(len(maps))):
        own_tiles, coarse = split_sky(sky, device)
        tiles += own_tiles
        large_scales.append(coarse)
        digest.update(sky.digest().encode())
    kept = {"sphere": sets[0].healpix, "large_scales": large_scales[0]}
    return example_sets(tiles), kept | {"example_hash": digest.hexdigest()}


class Intake:
    """Goes through the examples once, and keeps a record of them.

    Attributes
    ----------
    noise
        What was taken for noise in the first example that had any, in words, or "".
    """

    def __init__(
        self,
        sets: Sequence[Maps],
        halves: Sequence[Maps] | None,
        settings: ModelSettings,
        device: torch.device,
    ) -> None:
        self.sets, self._halves, self._device = sets, halves, device
        self._removes_noise = settings.model == "default" and not settings.keep_noise
        self._digests: list[str] = []
        self.noise = ""
        if halves is not None:
            self._check_halves(halves)

    def __iter__(self) -> Iterator[tuple[Maps, Domain]]:
        for index, example in enumerate(each_example(self.sets)):
            halves = self._halves and [half[index] for half in self._halves]
            self._digests += [maps.digest() for maps in (example, *(halves or ()))]
            domain = Domain.of(example, self._device)
            if self._removes_noise:
                example, noise = without_noise(example, halves, domain)
                self.noise = self.noise or noise
                # Noise may have hidden a seam between opposite edges.
                domain = Domain.of(example, self._device) if noise else domain
            yield example, domain

    @property
    def example_hash(self) -> str:
        """Of the maps as they came."""
        if len(self._digests) == 1:
            return self._digests[0]
        return hashlib.sha256("".join(self._digests).encode()).hexdigest()

    def _check_halves(self, halves: Sequence[Maps]) -> None:
        if not self._removes_noise:
            raise DustgenError(
                "halves describe noise that is to be left out, which keep_noise and the published "
                "models do not do: leave out one or the other"
            )
        is_pair = isinstance(halves, list | tuple) and len(halves) == 2
        if not is_pair or not all(isinstance(half, Maps) for half in halves):
            raise DustgenError(f"halves is {halves!r:.80}: expected two Maps, (first, second)")
        count = sum(map(len, self.sets))
        if any(len(half) != count for half in halves):
            raise DustgenError(
                f"the halves hold {len(halves[0])} and {len(halves[1])} realisations, and there "
                f"are {count} examples: give one of each half for each example"
            )
