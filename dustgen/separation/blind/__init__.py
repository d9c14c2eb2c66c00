"""Separation without a spectral model: the channels are X = A S + N, and A is found from them."""
