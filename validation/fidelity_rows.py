"""The rows of fidelity.py. Each takes the table and a case."""

import argparse
import math
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from ridges import filament_length
from shapes import SHAPES, nearest_distances, shapes

import dustgen
from dustgen import Maps, stats
from dustgen.maps.intensity import find_intensity
from dustgen.maps.polarisation import qu_to_eb
from dustgen.validation.scores import NAMES, error_ratio, scores

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "scripts"))
from reference import SCORES, Reference  # noqa: E402

NETWORKS, STEPS, LONG_STEPS = 3, 150, 600
"""The AUC is the mean of so many networks. One more is trained for longer, and only shown."""
MARGIN = 24
"""Pixels at each edge of an observed map that the network does not see."""


@dataclass
class Case:
    """An example, with other draws of its process if there are any. Realisations are made once."""

    name: str
    example: Maps
    args: argparse.Namespace
    fresh: Maps | None = None
    observed: bool = False

    def sample(self, n, **settings):
        return dustgen.Model(self.example, device=self.args.device, **settings).sample(n, seed=0)

    @cached_property
    def made(self):
        return self.sample(max(self.args.n, len(self.example)), scatter="none")

    @cached_property
    def published(self):
        return self.sample(max(1, self.args.n // 2), model="paper", scatter="none")

    def local(self, maps):
        """log I, Q/I and U/I of every band, (n, channel, y, x)."""
        x = torch.tensor(maps.data, dtype=torch.float64, device=self.args.device)
        column = torch.tensor(intensity(maps), device=x.device)[:, :, None]
        # A column density has a unit whose square is out of float32's range.
        column = column / np.median(intensity(self.example))
        return torch.cat([column.log(), x[:, :, 1:] / column], 2).flatten(1, 2).float()

    def teb(self, maps):
        """I, E and B, each (n, band, y, x)."""
        i, q, u = torch.tensor(maps.data, dtype=torch.float64, device=self.args.device).unbind(2)
        return i, *qu_to_eb(q, u)


def intensity(maps):
    """I or its stand-in, with any logarithm undone, (n, band, y, x)."""
    field, base = find_intensity(maps)
    x = maps.data[:, :, field].astype(float)
    return base**x if base else x


def polarisation_fraction(maps):
    return np.hypot(maps.field("Q"), maps.field("U")) / intensity(maps)


def classifier(table, case):
    """Patches of the example against those of realisations; for many examples, of fresh draws."""
    real = case.local(case.fresh if len(case.example) > 1 else case.example)
    made = case.local(case.made)
    if case.observed:
        real, made = (x[..., MARGIN:-MARGIN, MARGIN:-MARGIN] for x in (real, made))
    found = [stats.classifier_test(real, made, steps=STEPS, seed=seed) for seed in range(NETWORKS)]
    limit = 0.65 if case.observed else 0.6
    if case.args.quick:  # So small a map has few patches.
        limit += 2 * found[0].error
    table.within(f"{case.name}: AUC", np.mean([one.auc for one in found]), high=limit)
    longer = stats.classifier_test(real, made, steps=LONG_STEPS).auc
    table.show(f"{case.name}: AUC after {LONG_STEPS // STEPS} times the training", longer)


def four_point(table, case):
    (t, e, b), (made_t, made_e, made_b) = case.teb(case.example), case.teb(case.made)
    for name, real, made in (("EB", (e, b), (made_e, made_b)), ("TT", (t,), (made_t,))):
        true = float(stats.four_point_excess(*real))
        ratio = float(stats.four_point_excess(*made).quantile(0.5)) / true
        table.within(
            f"{case.name}: {name} four-point excess over the example's {true:.3g}", ratio, 0.8, 1.25
        )


def filaments(table, case):
    def length(images):
        return np.mean([filament_length(image) for image in images])

    def log_i(maps):
        return np.log(intensity(maps)[:, 0])

    true = length(log_i(case.example))
    name = f"{case.name}: longest tenth of filaments over the example's {true:.0f} pixels"
    table.within(name, length(log_i(case.made)) / true, low=0.8)
    white = np.random.default_rng(0).normal(size=(4, *case.example.shape))
    phases = np.exp(1j * np.angle(np.fft.fft2(white)))
    twins = np.fft.ifft2(np.fft.fft2(log_i(case.example)) * phases).real
    table.show(f"{case.name}: the same with random phases", length(twins) / true)
    if case.fresh is not None:
        table.show(f"{case.name}: the same in true draws", length(log_i(case.fresh)) / true)


def patches(table, case):
    """Copying. Where there is no other draw, the example turned upside down stands in for one."""
    example = case.local(case.example)
    others = example.flip(2, 3) if case.fresh is None else case.local(case.fresh)
    made, other = (nearest_distances(example[0], x) for x in (case.local(case.made), others))
    ratio = float(made.mean() / other.mean())
    error = float(other.std() / other.mean()) * math.sqrt(1 / made.numel() + 1 / other.numel())
    name = f"{case.name}: distance to the nearest patch over another draw's"
    table.within(name, ratio, low=1 - 2 * error)
    nearest = float(made.quantile(0.05) / other.quantile(0.05))
    table.show(f"{case.name}: the same at the 5th percentile", nearest)


def spectra(table, case):
    """The realisations' mean, in its worst band and octave from 2 cycles per side to Nyquist."""
    side = min(case.example.shape)
    edges = stats.ring_edges(4 * math.pi / side, math.pi, per_octave=1)
    pairs = [(0, 0), (1, 1), (2, 2), (0, 1)]
    true, made = (
        stats.power_spectra(torch.stack(case.teb(maps), 2), edges, pairs).power.mean(0)
        for maps in (case.example, case.made)
    )
    (tt, ee, bb, _), (_, *differences) = true.unbind(1), (made - true).unbind(1)
    scales = {"EE": ee, "BB": bb, "TE, over √(TT EE),": (tt * ee).sqrt()}
    for (name, scale), difference in zip(scales.items(), differences, strict=True):
        worst = 100 * float((difference / scale).abs().max())
        table.within(f"{case.name}: % error of {name} in the worst octave", worst, high=5)


def errors(table, case):
    """Against the scores of the authors' code, or else those of `--model paper`."""
    found = scores(case.example, case.made, case.args.device)
    table.show(f"{case.name}: scores", " ".join(f"{key} {x:.3f}" for key, x in found.items()))
    reference = SCORES.get(case.name.replace("mhd", "ieb"))  # They are the same sky.
    reference = reference or scores(case.example, case.published, case.args.device)
    ratio, worst = error_ratio(found, reference)
    table.within(f"{case.name}: error ratio", ratio, high=0.33)
    table.within(f"{case.name}: largest ratio of {len(NAMES)} scores", worst, high=1)
    limit = 0.5 if case.name in ("ieb_512", "i_5band_256") else 1
    table.within(f"{case.name}: ratio of euler", found["euler"] / reference["euler"], high=limit)
    table.within(f"{case.name}: copy", found["copy"], high=reference["copy"] + 0.05)


def hessian_shapes(table, case):
    true = shapes(case.example, case.args.device)
    own, published = (
        (shapes(maps, case.args.device) - true).square().mean((1, 2)).sqrt()
        for maps in (case.made, case.published)
    )
    for name, *pair in zip(SHAPES, own, published, strict=True):
        table.show(f"{case.name}: error in {name} (default, paper)", "{:.3f} {:.3f}".format(*pair))
    ratio = (own / published).log().mean().exp()
    table.within(f"{case.name}: error of those shapes over the paper's", ratio, high=1)


def published_loss(table, case):
    oracle = Reference(case.example, case.args.device)
    losses = [
        oracle.evaluate(oracle.channels(maps), gradient=False)[0]
        for maps in case.published.blocks(1)
    ]
    name = f"{case.name}: PyWPH's loss of --model paper over the reference's"
    table.within(name, np.mean(losses) / SCORES[case.name]["loss"], high=1.25)


def fraction(table, case):
    ratio = polarisation_fraction(case.made).max() / polarisation_fraction(case.example).max()
    table.within(f"{case.name}: highest P/N_H over the data's", round(ratio, 3), high=1)


def verdict(table, case):
    report = dustgen.validate(case.example, case.made, device=case.args.device)
    for row in report.rows:
        if row.name == "classifier":
            table.show(f"{case.name}: AUC of validate, on the resolved scales", row.value)
    failed = report.failed
    table.check(f"{case.name}: rows that fail", "none", ", ".join(failed) or "none", not failed)


def physical(table, case):
    """With natural scatter, which could carry realisations out of bounds."""
    made = case.sample(case.args.n)
    beyond = polarisation_fraction(made) > polarisation_fraction(case.example).max()
    name = f"{case.name}, natural scatter"
    table.within(f"{name}: % of pixels above the example's P/I", 100 * beyond.mean(), high=0.1)
    least = intensity(made).min() / intensity(case.example).min()
    table.within(f"{name}: least I over the example's", least, low=1e-3)
