"""The rows of sphere.py on time and memory. Times are the processor's."""

import contextlib
import io
import resource
import time

import healpy as hp
import numpy as np
from sphere_skies import compare_spectra, example_of

import dustgen

FOSCAT_NSIDE, FOSCAT_ITERATIONS = 128, 300


def seconds(function, *arguments, **keywords):
    start = time.process_time()
    function(*arguments, **keywords)
    return time.process_time() - start


def draw_time(model, **where):
    """Of one realisation, after a first has paid for what all of them share."""
    model.sample(1, 0, **where)
    return seconds(model.sample, 1, 1, **where)


def cap(nside, share):
    """A footprint that holds a share of the sky, around a pole."""
    return np.arange(12 * nside**2) < share * 12 * nside**2


def pixel_cost(table, args):
    nside = max(args.nside, 128)
    example = example_of(args, "I", 256, nside)
    model = dustgen.Model(example, device=args.device)
    flat = draw_time(model) / example.data.size
    sky = draw_time(model, nside=nside) / (12 * nside**2)
    table.show(
        f"µs for a flat pixel, and for one at nside {nside}", f"{1e6 * flat:.0f}, {1e6 * sky:.0f}"
    )
    table.within("the cost of a pixel on the sphere over a flat one's", sky / flat, high=2)


def footprint_cost(table, args):
    nside = max(args.nside, 128)
    model = dustgen.Model(example_of(args, "I", nside=nside), device=args.device)
    whole = draw_time(model, nside=nside)
    for share in (0.02, 0.1, 0.4):
        part = draw_time(model, nside=nside, footprint=cap(nside, share))
        table.show(
            f"the cost of {share:.0%} of the sky at nside {nside}, over the whole", part / whole
        )


def foscat(table, args):
    try:
        from foscat import scat_cov
    except ImportError as error:
        table.show(f"FOSCAT is left out: {error}", "")
        return
    model = dustgen.Model(example_of(args, "I", nside=FOSCAT_NSIDE), device=args.device)
    start = time.process_time()
    sky = model.sample(1, 0, nside=FOSCAT_NSIDE).data[0, 0, 0, 0]
    own = time.process_time() - start

    target = hp.reorder(np.log(sky), r2n=True)
    with contextlib.redirect_stdout(io.StringIO()):
        synthesis = scat_cov.funct(NORIENT=4, KERNELSZ=3).synthesis
        # The first call builds its kernels, which takes minutes.
        _, few, more = (seconds(synthesis, target, nstep=1, NUM_EPOCHS=n) for n in (1, 1, 3))
    theirs = few + (more - few) / 2 * (FOSCAT_ITERATIONS - 1)
    table.show(
        "seconds at nside 128: dustgen, and FOSCAT (extrapolated)", f"{own:.1f}, {theirs:.0f}"
    )
    table.within("FOSCAT's time over dustgen's, from 3 of its 300 iterations", theirs / own, 200)


def large_skies(table, args):
    """The cost of a pixel of I, Q and U at two nsides a factor 8 apart, and the peak memory.

    Each sweep takes one step. The memory does not depend on their number, and more of them would
    lower the ratio: a step costs the same for any tile, and fine skies have fewer for their pixels.
    """
    costs = []
    for nside in (args.largest // 8, args.largest):
        example = example_of(args, "IQU", nside=nside)
        model = dustgen.Model(example, iterations=3, scatter="none", device=args.device)
        if not costs:
            model.sample(1, 1, nside=nside)
        start = time.process_time()
        sky = model.sample(1, 0, nside=nside).data[:, 0, :, 0]
        taken = time.process_time() - start
        costs.append(taken / sky.shape[-1])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        estimate = model._last_skies.cost
        table.show(f"nside {nside}: µs for a pixel", 1e6 * costs[-1])
        table.show("  seconds, and their estimate", f"{taken:.0f}, {estimate.seconds:.0f}")
        table.show("  peak GB, and its estimate", f"{peak:.1f}, {estimate.memory / 1e9:.1f}")
    table.within("the cost of a pixel in the second over the first", costs[1] / costs[0], high=2)
    table.within(f"peak memory at nside {nside}, in GB", peak, high=16)
    # The example has few modes in any coarser octave.
    compare_spectra(table, sky, example, nside // 4)
