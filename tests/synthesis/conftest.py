import pytest

import dustgen


@pytest.fixture(scope="session")
def cloud():
    """Two draws of I, Q, U at 64² in one band."""
    return dustgen.simulate(64, seed=0, n=2, device="cpu")


@pytest.fixture(scope="session")
def bands():
    """Two draws of I, Q, U at 32² in three bands."""
    return dustgen.simulate(32, (217, 353, 857), seed=0, n=2, device="cpu")
