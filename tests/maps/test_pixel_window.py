import numpy as np
import pytest

from dustgen.maps.pixel_window import pixel_window

HEALPIX_TABLES = {
    8: [0.94884494, 0.8178055, 0.63450422],
    128: [0.95393867, 0.82673447, 0.64558734],
    2048: [0.95426702, 0.82731875, 0.64630669],
}
"""healpy's `pixwin` at ℓ = 1, 2 and 3 times nside."""


@pytest.mark.parametrize("nside", HEALPIX_TABLES)
def test_the_window_is_that_of_healpix(nside):
    window = pixel_window(nside, 3 * nside)
    np.testing.assert_allclose(window[::nside], [1, *HEALPIX_TABLES[nside]], rtol=1e-4)
