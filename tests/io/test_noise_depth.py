import numpy as np
import pytest

import dustgen
from dustgen import DustgenError, Maps
from dustgen.io import read_extras
from dustgen.maps import Healpix, Noise
from dustgen.maps.sphere_sampling import pixel_centres
from dustgen.maps.whole_sky import to_frame, to_nside

SPHERE = Healpix(32, "C")
POINTS = pixel_centres(SPHERE, np.arange(SPHERE.pixels))


@pytest.fixture
def uneven():
    depth = np.where(POINTS[2] < 0.8, 2 + POINTS[2], np.nan)
    values = depth * np.random.default_rng(0).normal(size=(2, SPHERE.pixels))
    noise = Noise([1.0, 2.0], depth=depth)
    return Maps(values, healpix=SPHERE, freqs=[90, 150], unit="uK_CMB", noise=noise)


@pytest.mark.parametrize("suffix", ["h5", "fits"])
def test_depth_survives_files_slices_and_units(uneven, tmp_path, suffix):
    path = tmp_path / f"maps.{suffix}"
    dustgen.write(uneven, path, extras={"other": uneven})
    extras = read_extras(path)
    assert list(extras) == ["other"]
    for maps in (dustgen.read(path), dustgen.read(path, freqs=150)[0], extras["other"]):
        np.testing.assert_allclose(maps.to_unit("K_RJ").noise.depth, uneven.noise.depth, rtol=1e-6)


def test_depth_follows_the_pixels(uneven, tmp_path):
    coarse = to_nside(uneven, 16)
    height = pixel_centres(coarse.healpix, np.arange(3072))[2]
    np.testing.assert_allclose(coarse.noise.rms, uneven.noise.rms / 2)
    np.testing.assert_allclose(coarse.noise.depth[0, height < 0.7], 2 + height[height < 0.7], 0.01)

    # The Galactic pole is at a declination of 27.1°.
    at_pole = to_frame(uneven, "G").noise.depth[0, :4].mean()
    assert at_pole == pytest.approx(2 + np.sin(np.radians(27.1)), rel=0.01)

    dustgen.write(uneven, tmp_path / "maps.fits")
    patch = dustgen.read(tmp_path / "maps.fits", patch=(0, -30, 60))
    assert patch.noise.depth.shape == patch.shape
    assert np.median(patch.noise.depth) == pytest.approx(1.5, rel=0.1)


def test_a_depth_of_another_shape_is_refused():
    with pytest.raises(DustgenError, match="depth has shape"):
        Maps(np.ones((4, 4)), noise=Noise(1.0, depth=np.ones((3, 3))))
