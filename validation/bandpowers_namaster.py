"""NaMaster's side of bandpowers.py: `python bandpowers_namaster.py IN.npz OUT.npz`.

It runs in a Python that has pymaster, and needs no dustgen. NaMaster keeps its default settings.
"""

import sys
import time

import numpy as np
import pymaster as nmt


def on_sphere(weights, edges):
    lmax = 3 * int(np.sqrt(weights.size / 12)) - 1
    width = edges[1] - edges[0]
    ends = np.unique([2, *np.arange(edges[0] % width, lmax - 10, width).clip(2), lmax + 1])
    ends = ends.astype(int)
    bins = nmt.NmtBin.from_edges(ends[:-1], ends[1:], is_Dell=True)

    def field(maps):
        return nmt.NmtField(weights, maps, purify_b=len(maps) == 2)

    def workspace(a, b):
        return nmt.NmtWorkspace.from_fields(a, b, bins)

    return field, workspace, nmt.compute_coupled_cell, np.isin(ends[:-1], edges[:-1]), 1.0


def on_plane(weights, edges, pixel):
    """Flat bins are of C_ℓ, and become D_ℓ by the mean ℓ(ℓ + 1) / 2π of their modes."""
    width = edges[1] - edges[0]
    ends = np.arange(edges[0] % width, edges[-1] + 4 * width, width)
    bins, side = nmt.NmtBinFlat(ends[:-1], ends[1:]), len(weights) * pixel
    k = 2 * np.pi * np.fft.fftfreq(len(weights), pixel)
    ell = np.hypot(k, k[:, None])
    sums = np.histogram(ell, edges, weights=ell * (ell + 1) / (2 * np.pi))[0]

    def field(maps):
        return nmt.NmtFieldFlat(side, side, weights, maps, purify_b=len(maps) == 2)

    def workspace(a, b):
        coupling = nmt.NmtWorkspaceFlat()
        coupling.compute_coupling_matrix(a, b, bins)
        return coupling

    def coupled(a, b):
        return nmt.compute_coupled_cell_flat(a, b, bins)

    factor = sums / np.histogram(ell, edges)[0]
    return field, workspace, coupled, np.isin(ends[:-1], edges[:-1]), factor


def main():
    given = dict(np.load(sys.argv[1]))
    skies, weights, edges = given["skies"].astype(float), given["weights"], given["edges"]
    if skies.ndim == 3:
        field, workspace, coupled, wanted, factor = on_sphere(weights.ravel(), edges)
    else:
        field, workspace, coupled, wanted, factor = on_plane(weights, edges, float(given["pixel"]))
        # NaMaster's flat angles are those of the pixel frame's mirror image.
        skies[:, 2] *= -1

    def pairs(sky):
        t, p = field(sky[:1]), field(sky[1:])
        return (t, t), (t, p), (p, p)

    workspaces = [workspace(*pair) for pair in pairs(skies[0])]
    start, rows = time.process_time(), []
    for sky in skies:
        both = zip(workspaces, pairs(sky), strict=True)
        rows.append(np.vstack([one.decouple_cell(coupled(*pair)) for one, pair in both]))
    seconds = (time.process_time() - start) / len(skies)
    # TT, TE, TB, EE, EB and BB, leaving out BE.
    spectra = np.array(rows)[:, [0, 1, 2, 3, 4, 6]][..., wanted] * factor
    if skies.ndim == 4:
        spectra[:, [2, 4]] *= -1
    np.savez(sys.argv[2], spectra=spectra, seconds=seconds)


if __name__ == "__main__":
    main()
