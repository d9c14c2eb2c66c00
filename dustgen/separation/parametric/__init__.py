"""The parametric method: a sky model fitted to each pixel's spectrum."""

from dustgen.separation.parametric.method import parametric

__all__ = ["parametric"]
