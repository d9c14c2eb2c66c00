"""Progress of work that comes in parts."""

from dustgen.runtime import Progress


def part_of(progress: Progress | None, index: int, count: int) -> Progress | None:
    """The callback for one of several equal parts of the work."""
    if progress is None:
        return None
    return lambda done, total: progress(index + done / total, count)
