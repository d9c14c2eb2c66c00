"""Processor time and peak memory of every command but `generate`, each in a fresh process on one
thread.

python scripts/benchmark_commands.py [--cases 64 512] [--jobs validate observe] [--baseline DIR]
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True)
class Case:
    """Simulated clouds, cut to `height` rows and given a hole if that is set.

    The first is also the example.
    """

    title: str
    side: int
    fields: str
    freqs: str = "353"
    n: int = 1
    height: int | None = None


CASES = {
    "64": Case("64², IQU", 64, "I,Q,U"),
    "masked": Case(
        "151×229 with a hole, IQU in 5 bands", 229, "I,Q,U", "217,353,545,857,3000", height=151
    ),
    "512": Case("512², I", 512, "I"),
    "2048": Case("2048², I", 2048, "I"),
    "1000": Case("1000 of 32², I", 32, "I", n=1000),
}
PREPARE = """
import dustgen, numpy as np
maps = dustgen.read("clouds.h5", fields="{fields}")
data = np.array(maps.data[..., :{height}, :])
if {height}:
    data[..., 40:70, 50:90] = np.nan
maps = dustgen.Maps(data, fields=maps.fields, freqs=maps.freqs, unit="MJy/sr",
                    pixel_size=3, periodic=not {height})
dustgen.write(maps, "samples.fits")
dustgen.write(maps[0], "example.fits")
"""
OBSERVE = "--instrument planck --out-freqs 100,143,217,353,545,857"
OBSERVE += " --components cmb --out-fields I --seed 0"
JOBS = {
    "simulate": "simulate --size {side} --freqs {freqs} -n {n} --seed 0 -o clouds.h5 --overwrite",
    "inspect": "inspect example.fits",
    "validate": "validate example.fits --samples samples.fits",
    "validate -o": "validate example.fits --samples samples.fits -o report.html",
    "observe": f"observe samples.fits {OBSERVE} -o sky.h5",
    "separate": "separate sky.h5 --components cmb,dust -o parametric.h5",
    "separate --method ilc": "separate sky.h5 --method ilc -o ilc.h5",
    "separate --method smica": "separate sky.h5 --method smica -o smica.h5",
}


class Usage(NamedTuple):
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.{1 if self.seconds < 10 else 0}f} s, {self.gigabytes:.1f} GB"


def measure(arguments: list[str], folder: Path, checkout: Path | None = None) -> Usage | None:
    """Run Python on the dustgen of some checkout, or on its own. A failure gives None.

    Status 1 is allowed only as the verdict of `validate`.
    """
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    if checkout:
        environment["PYTHONPATH"] = str(checkout.resolve())
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, int("validate" in arguments)):
        return None
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)


def column(case: Case, jobs: list[str], baseline: Path | None) -> list[str]:
    def run(job: str, folder: Path, checkout: Path | None) -> Usage | None:
        command = JOBS[job].format(**vars(case))
        usage = measure(["-m", "dustgen", *shlex.split(command)], folder, checkout)
        print(f"{case.title}: {checkout or 'dustgen'}: {command}: {usage}", file=sys.stderr)
        return usage

    with tempfile.TemporaryDirectory() as scratch:
        theirs, ours = Path(scratch, "baseline"), Path(scratch, "current")
        theirs.mkdir()
        # The baseline makes the inputs of both, since it may not read newer files.
        simulation = run("simulate", theirs, baseline)
        measure(["-c", PREPARE.format(**vars(case))], theirs, baseline)
        shutil.copytree(theirs, ours)

        cells = []
        for job in jobs:
            before = simulation if job == "simulate" else run(job, theirs, baseline)
            now = run(job, ours, None) if baseline else before
            cell = str(now or "fails")
            if baseline and now and before:
                cell += f": {now.seconds / before.seconds:.2f} of {before}"
            cells.append(cell)
        return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument(
        "--jobs", nargs="+", choices=JOBS, default=[*JOBS], help="separate needs observe before it"
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="DIR", help="a checkout of an earlier dustgen, to run too"
    )
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "dustgen" / "__init__.py").exists():
        parser.error(f"{options.baseline} is not a checkout of dustgen")

    print("dustgen --help:", measure(["-m", "dustgen", "--help"], Path()), end="\n\n")
    columns = [["Command", "---", *(f"`{job}`" for job in options.jobs)]]
    for case in map(CASES.get, options.cases):
        columns.append([case.title, "---", *column(case, options.jobs, options.baseline)])
    for row in zip(*columns, strict=True):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
