import pytest

import dustgen


@pytest.fixture(scope="session")
def clouds():
    return dustgen.simulate(96, seed=5, n=9)


@pytest.fixture(scope="session")
def bands():
    return dustgen.simulate(64, (217, 353, 857, 3000), seed=6, n=4)
