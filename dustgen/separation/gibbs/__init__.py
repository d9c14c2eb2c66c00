"""Commander's data model on a patch, d = g B F(β, Δ) a + T m + n, and a Gibbs sampler for it."""

from dustgen.separation.gibbs.method import gibbs

__all__ = ["gibbs"]
