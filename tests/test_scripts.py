"""The studies and benchmarks are too slow to run here, but each must at least import."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NEED_OTHER_PACKAGES = {"bandpowers_namaster", "cmb_table"}


@pytest.mark.parametrize("name", ["validation", "scripts"])
def test_every_script_finds_what_it_imports(name):
    modules = sorted({path.stem for path in (ROOT / name).glob("*.py")} - NEED_OTHER_PACKAGES)
    # Scripts import their neighbours by bare names, which are kept out of this process.
    command = [sys.executable, "-c", f"import {', '.join(modules)}"]
    run = subprocess.run(command, cwd=ROOT / name, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
