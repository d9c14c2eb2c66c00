"""What the studies share: their options, and a table of expected against measured values."""

import argparse
import importlib.util
import math
import sys
from pathlib import Path
from types import ModuleType


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--quick", action="store_true", help="a small form, of under five minutes on two cores"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    return parser


def tool(path: Path) -> ModuleType:
    """An independent scorer, from its file."""
    specification = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


class Table:
    """Prints rows as they come, and exits with 1 at the end of a `with` block if one failed."""

    def __enter__(self) -> "Table":
        self.failed = 0
        self._print("", "expected", "measured", "")
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is None and self.failed:
            sys.exit(f"{self.failed} rows failed")

    def check(self, name: str, expected: str, measured: str, passed: bool) -> None:
        self.failed += not passed
        self._print(name, expected, measured, "ok" if passed else "FAILED")

    def within(
        self, name: str, value: float, low: float = -math.inf, high: float = math.inf
    ) -> None:
        """A row that passes if the value lies between two limits."""
        limits = f"{low:.3g} to {high:.3g}"
        if low == -math.inf:
            limits = f"≤ {high:.3g}"
        elif high == math.inf:
            limits = f"≥ {low:.3g}"
        self.check(name, limits, f"{value:.3g}", low <= value <= high)

    def show(self, name: str, value: float | str) -> None:
        """A row that is not judged."""
        self._print(name, "", value if isinstance(value, str) else f"{value:.3g}", "")

    def _print(self, name: str, expected: str, measured: str, verdict: str) -> None:
        print(f"{name:64} {expected:>16} {measured:>16}  {verdict}".rstrip(), flush=True)
