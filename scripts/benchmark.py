"""Time synthesis beside the published method, and measure its memory and growth.

MAPS is a folder with ieb_256.npy, ieb_512.npy and i_5band_256.npy, for which the reference's scores
are known. Without one the simulated cloud is timed, at the iterations that those maps need, and
reference quality cannot be judged. The reference runs under dustgen's own allocator settings.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from reference import EVALUATIONS_PER_ITERATION, FREQS, SCORES, Reference, describe

import dustgen
from dustgen.memory import reused_memory
from dustgen.runtime import pick_device
from dustgen.validation.scores import error_ratio, scores

PARTS = ("speed", "judged", "large", "bands", "single", "coefficients", "memory", "growth")
ROOT = Path(__file__).parents[1]
QUICK = dustgen.synthesis.read_recipe(ROOT / "synthesis/quick.toml")[0]
TIMER = """
import json, sys, time, numpy, dustgen
example, settings = dustgen.read("example.npy", fields="IQU"), json.loads(sys.argv[1])
dustgen.Model(example, **settings | {"iterations": 1}).sample(1, seed=1)
start = time.perf_counter()
samples = dustgen.Model(example, **settings).sample(8, seed=0)
print((time.perf_counter() - start) / 8)
numpy.save("samples.npy", samples.data[:, 0])
"""
"""Times one version of dustgen, which PYTHONPATH picks."""


def timed(work):
    """The seconds that some work takes, and its result."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    began = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - began, result


def typical(work, repeats=5):
    work()
    return statistics.median(timed(work)[0] for _ in range(repeats))


def afresh(work, *arguments):
    """In a process of its own, since a heap that earlier work left would hide peaks of memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def report(case, measured, target=""):
    print(f"{case:58} {measured}{f'   [target: {target}]' if target else ''}", flush=True)


def load(name, args):
    if args.maps:
        return dustgen.read(args.maps / f"{name}.npy", **describe(name))
    if "band" in name:
        return dustgen.Maps(dustgen.simulate(256, FREQS, seed=0).field("I")[0], **describe(name))
    return dustgen.simulate(int(name[-3:]), seed=0)


def rough_sky(side):
    """Cheap positive I, with Q and U, of any size."""
    k = (
        np.hypot(*np.meshgrid(np.fft.fftfreq(side), np.fft.rfftfreq(side), indexing="ij"))
        + 1 / side
    )
    x = np.fft.irfft2(
        np.fft.rfft2(np.random.default_rng(0).normal(size=(3, side, side))) * k**-1.4, (side, side)
    )
    x /= x.std()
    x[1:] *= 0.05 * np.exp(x[0] / 2)
    x[0] = np.exp(x[0] / 2)
    return dustgen.Maps(x.astype(np.float32), fields="IQU", periodic=True)


@reused_memory()
def reference_seconds(name, args):
    reference = Reference(load(name, args), args.device)
    if args.device == "cuda":
        seconds, loss = timed(reference.run)
        report(f"{name}: the reference, one whole run", f"{seconds:.0f} s, final loss {loss:.2g}")
        return seconds

    each = min(timed(lambda: reference.evaluate(reference.start()))[0] for _ in range(2))
    seconds = each * reference.iterations * EVALUATIONS_PER_ITERATION
    report(f"{name}: the reference", f"{seconds:.0f} s, extrapolated from {each:.1f} s a step")
    return seconds


def synthesis(name, args, target=""):
    """Times include measuring the example, and bringing the realisations back to memory."""
    example = load(name, args)
    slow = float("nan") if args.no_reference else afresh(reference_seconds, name, args)
    n = 64 if args.device == "cuda" else 8

    def run(**settings):
        seconds, samples = timed(
            lambda: dustgen.Model(example, device=args.device, **settings).sample(n, seed=0)
        )
        found = scores(example, samples, args.device)
        ratio, worst = error_ratio(found, SCORES[name]) if args.maps else (float("nan"),) * 2
        line = f"{seconds / n:.3g} s each, {slow * n / seconds:.0f} times; "
        line += f"error ratio {ratio:.2f} (worst {worst:.2f}); "
        return line + ", ".join(
            f"{key} {value:.3f}" for key, value in found.items()
        ), ratio <= 1 and worst <= 1.25

    run(iterations=1)
    for iterations in range(QUICK["iterations"], 41):
        line, good = run(**QUICK | {"iterations": iterations})
        if good or not args.maps:
            break
    case = f"{name}: quick.toml, {iterations} iterations{', reference quality' * good}"
    report(case, line, target)
    report(f"{name}: default settings, where scores include the scatter", run()[0])


def speed(args):
    synthesis("ieb_512" if args.device == "cuda" else "ieb_256", args, "5000 times")


def judged(args):
    """I, Q, U at 256² beside the default of another version, with the AUC that a judge gives."""
    if not (args.maps and args.baseline and args.judge):
        report("the default model beside another version", "needs MAPS, --baseline and --judge")
        return
    example = np.load(args.maps / "iqu_512.npy").reshape(3, 256, 2, 256, 2).mean((2, 4))

    def run(checkout, **settings):
        """The seconds for each realisation, and their AUC."""
        settings = json.dumps({"scatter": "none", "device": args.device, **settings})
        variables = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        with tempfile.TemporaryDirectory() as folder:
            np.save(Path(folder) / "example.npy", example)
            timer = [sys.executable, "-c", TIMER, settings]
            seconds = subprocess.check_output(timer, cwd=folder, env=variables)
            judge = [sys.executable, args.judge.resolve(), "example.npy", "samples.npy"]
            verdict = subprocess.check_output(judge, cwd=folder, env={"OMP_NUM_THREADS": "1"})
        return float(seconds), float(verdict.split()[1])

    before, auc = run(args.baseline)
    report("the baseline's default model", f"{before:.2f} s each, AUC {auc:.2f}")
    for iterations in (None, 16, 12):
        seconds, auc = run(ROOT, iterations=iterations)
        report(
            f"the default model, {iterations or 'default'} iterations",
            f"{seconds:.2f} s each, {seconds / before:.2f} of the baseline's; AUC {auc:.2f}",
            "0.5, at an AUC of 0.6",
        )


def large(args):
    """The GPU's case on a CPU. It needs as many iterations on either."""
    if args.device == "cpu":
        synthesis("ieb_512", args)


def bands(args):
    synthesis("i_5band_256", args)


def single(args):
    gpu = args.device == "cuda"
    example = load("ieb_512" if gpu else "ieb_256", args)
    seconds = typical(lambda: dustgen.Model(example, device=args.device).sample(1, seed=0), 3)
    report(f"one realisation of 3×{example.shape[0]}², warm", f"{seconds:.2f} s", "1 s" * gpu)
    with tempfile.TemporaryDirectory() as folder:
        dustgen.write(example, f"{folder}/in.h5")
        command = [
            sys.executable,
            "-m",
            "dustgen",
            "generate",
            f"{folder}/in.h5",
            "-o",
            f"{folder}/out.npy",
        ]
        seconds, _ = timed(
            lambda: subprocess.run(
                [*command, "--device", args.device], check=True, capture_output=True
            )
        )
    report("the same from a cold command", f"{seconds:.1f} s", "20 s" * gpu)


@reused_memory()
def coefficients(args):
    import pywph

    x = torch.tensor(load("ieb_256", args).data[0, 0, 1], device=args.device)
    cpu = args.device == "cpu"
    theirs = pywph.WPHOp(256, 256, 7, L=4, dn=4, device="cpu" if cpu else 0)
    cases = {"no gradient": False, "with gradient": True}

    def ours(x):
        return dustgen.wph.coefficients(x, J=7).values

    def seconds(engine, gradient, repeats):
        def work():
            values = engine(x.clone().requires_grad_(gradient))
            return values.abs().square().sum().backward() if gradient else values

        return typical(work, repeats)

    for case, gradient in cases.items():
        # The engines take turns, so that both meet the same load on the machine.
        rounds = [(seconds(theirs, gradient, 1), seconds(ours, gradient, 9)) for _ in range(5)]
        (slow, fast), each = np.median(rounds, 0), sorted(a / b for a, b in rounds)
        gain = f"{slow / fast:.0f} times PyWPH (rounds: {each[0]:.0f} to {each[-1]:.0f})"
        report(f"wph.coefficients of 256², {case}", f"{fast * 1e3:.0f} ms, {gain}")


def peak_memory(side, batch, device):
    """Bytes for each realisation of a batch. The heap grows a little with the iterations."""
    example = rough_sky(side)
    dustgen.Model(rough_sky(32), iterations=1, device=device).sample(seed=0)
    before = resident_peak()
    dustgen.Model(example, iterations=None if side < 2048 else 8, device=device).sample(
        batch, seed=0, batch=batch
    )
    return (
        torch.cuda.max_memory_allocated() if device == "cuda" else resident_peak() - before
    ) / batch


def resident_peak():
    """In bytes, on Linux. getrusage would give the parent's peak."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def memory(args):
    for side, batch, target in (
        (512, 16 if args.device == "cuda" else 1, "0.5 GB"),
        (2048, 1, "12 GB"),
    ):
        size = afresh(peak_memory, side, batch, args.device)
        report(f"memory for each 3×{side}², in a batch of {batch}", f"{size / 1e9:.2f} GB", target)


def growth(args):
    """The time of an iteration for each pixel, at the usual batch, after one run to warm up."""
    cost, usual = {}, 512 if args.device == "cuda" else 256
    dustgen.Model(rough_sky(256), device=args.device).sample(seed=0)
    for side in (256, 509, 512, 558, 1024, 2048):
        model, marks = (
            dustgen.Model(rough_sky(side), scatter="none", iterations=8, device=args.device),
            [],
        )
        n = model.batch_size()
        model.sample(
            n, seed=0, progress=lambda *_, marks=marks: marks.append(timed(time.perf_counter)[1])
        )
        cost[side] = statistics.median(np.diff(marks)) / (n * side**2)
        if side == usual:
            distance = cost[side] * side**2 / fft_floor(side, args.device)
    report(
        "ns for each pixel and iteration",
        ", ".join(f"{side}²: {1e9 * t:.3g}" for side, t in cost.items()),
    )
    report("2048² over 256²", f"{cost[2048] / cost[256]:.2f}", "2")
    report(
        "509² and 558² over 512²",
        f"{cost[509] / cost[512]:.2f}, {cost[558] / cost[512]:.2f}",
        "1.5",
    )
    report(f"an iteration at {usual}² over its wavelet FFTs alone", f"{distance:.1f}")


def fft_floor(side, device):
    """The seconds for the transforms of one realisation's 12 wavelet fields and moduli, both ways,
    over all octaves."""
    batch = 16 if device == "cuda" else 1
    z = torch.randn(batch, 12, side, side, dtype=torch.complex64, device=device)
    m = z.real.contiguous()
    one = typical(
        lambda: (
            torch.fft.fft2(torch.fft.ifft2(z, norm="forward")),
            torch.fft.irfft2(torch.fft.rfft2(m), norm="forward"),
        ),
        21,
    )
    return one * (2 + 1 / 3) / batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", nargs="?", type=Path, metavar="MAPS")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--no-reference", action="store_true", help="time dustgen alone")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="a checkout of version 0.2.0")
    parser.add_argument(
        "--judge",
        type=Path,
        metavar="FILE",
        help="a script that takes EXAMPLE.npy and SAMPLES.npy, and prints AUC and its value",
    )
    args = parser.parse_args()
    args.device = pick_device(args.device).type
    where = (
        torch.cuda.get_device_name()
        if args.device == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"dustgen {dustgen.__version__}, torch {torch.__version__}, {where}", flush=True)
    for part in args.only:
        afresh(globals()[part], args)


if __name__ == "__main__":
    main()
