"""Output files that are either complete or absent."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dustgen.errors import DustgenError

PathLike = str | os.PathLike[str]

FITS_SUFFIXES = (".fits", ".fit", ".fts", ".fits.gz")
HDF5_SUFFIXES = (".h5", ".hdf5")
RICH_SUFFIXES = (*FITS_SUFFIXES, *HDF5_SUFFIXES)
"""The formats that keep metadata and extras."""
MAP_SUFFIXES = (".npy", *RICH_SUFFIXES)
"""Every format that `write` has."""
FIGURE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")


def check_output(
    path: PathLike, overwrite: bool = False, suffixes: Sequence[str] | None = None
) -> Path:
    """Refuse a path that could not or should not be written. Call it before long work.

    Parameters
    ----------
    path
        The file to be written. Its folders need not exist.
    overwrite
        Whether an existing file may be replaced.
    suffixes
        The extensions that are allowed, such as `MAP_SUFFIXES`; by default any.

    Returns
    -------
    Path
        The path, with ~ expanded.
    """
    path = Path(os.path.expanduser(path))
    if suffixes and not path.name.lower().endswith(tuple(suffixes)):
        raise DustgenError(
            f"{path}: the extension picks the format, and must be one of {', '.join(suffixes)}"
        )
    try:
        if path.exists() and not path.is_file():
            raise DustgenError(f"{path} is a folder or a device: give the name of a file")
        if path.exists() and not overwrite:
            raise DustgenError(
                f"{path} exists: choose another name, or replace it with --overwrite"
            )
        folder = next(parent for parent in path.resolve().parents if parent.exists())
    except (OSError, RuntimeError) as error:
        raise DustgenError(f"cannot write {path}: {error}") from None
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise DustgenError(f"cannot write {path}: {folder} is not a folder that you may write in")
    return path


def temporary_name(path: Path) -> Path:
    """A new hidden name beside a file, with the same extension."""
    return path.with_name(f".part-{secrets.token_hex(6)}-{path.name[-48:]}")


@contextmanager
def atomic_output(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """A temporary name to write to, which becomes `path` once all is on disk.

    Missing folders are made. If the block fails, nothing is left and an existing file is untouched.

    Parameters
    ----------
    path
        The file to be written.
    overwrite
        Whether an existing file may be replaced.

    Yields
    ------
    Path
        A hidden name in the same folder, with the same extension.
    """
    final = check_output(path, overwrite).resolve()
    temporary = temporary_name(final)
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        # Another command may have made the file meanwhile.
        check_output(path, overwrite)
        temporary.replace(final)
    except OSError as error:
        raise DustgenError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if os.path.exists(temporary):
            temporary.unlink()


def save_figure(figure: Any, path: PathLike, overwrite: bool = False) -> None:
    """Write a matplotlib figure, in the format that the extension names."""
    with atomic_output(path, overwrite) as temporary:
        figure.savefig(temporary)
