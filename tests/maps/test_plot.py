"""`Maps.plot`, and what Jupyter shows."""

import healpy as hp
import numpy as np
import pytest
from matplotlib.colors import AsinhNorm, LogNorm, Normalize
from matplotlib.figure import Figure
from pixell import enmap

import dustgen
from dustgen import DustgenError, Maps
from dustgen.cli import main
from dustgen.maps import LazyMaps, side_by_side

RNG = np.random.default_rng(0)


def images(figure):
    return [ax.images[0] for ax in figure.axes if ax.images]


def shown(figure):
    return np.array([image.get_array().filled(np.nan) for image in images(figure)])


def stokes(colatitude, longitude):
    sine = np.sin(colatitude)
    return np.stack([3 + np.cos(colatitude), sine * np.sin(longitude), sine * np.cos(longitude)])


def test_a_sphere_is_drawn_as_healpy_draws_it():
    values = stokes(*hp.pix2ang(32, np.arange(12 * 32**2))).sum(0)
    (ours,) = shown(Maps(values, healpix=32).plot())
    projection = hp.projector.MollweideProj(xsize=ours.shape[1])
    theirs = projection.projmap(values, lambda *v: hp.vec2pix(32, *v))
    both = np.isfinite(ours) & np.isfinite(theirs)
    assert both.mean() > 0.77
    assert abs(ours - theirs)[both].mean() < 0.01


@pytest.mark.parametrize("degrees", [2, 0.15])
def test_a_sky_looks_the_same_on_car_as_on_healpix(degrees):
    shape, wcs = enmap.band_geometry(np.radians([-60, 30]), res=np.radians(degrees))
    latitude, longitude = enmap.posmap(shape, wcs)
    car = enmap.enmap(stokes(np.pi / 2 - latitude, longitude), wcs)
    car = shown(Maps(car, fields="IQU", pixel_size=60 * degrees).plot())
    sphere = stokes(*hp.pix2ang(64, np.arange(12 * 64**2)))
    sphere = shown(Maps(sphere, fields="IQU", healpix=64).plot())
    covered = np.isfinite(car).sum() / np.isfinite(sphere).sum()
    assert covered == pytest.approx((np.sin(np.pi / 3) + 0.5) / 2, abs=0.02)
    assert np.nanmax(abs(car - sphere)) < 0.05


def test_each_map_has_its_title_unit_stretch_and_mask():
    data = RNG.normal(size=(2, 2, 3, 40, 60))
    data[:, :, 0] = np.exp(data[:, :, 0])
    data[:, :, 2] **= 5
    data[0, 1, :, :5] = np.nan
    maps = Maps(data, fields="IQU", freqs=[150, 353], unit="uK_CMB", axes="realisation,band,field")
    figure = maps.plot(freqs="849.3um")
    assert [ax.get_title() for ax in figure.axes] == ["I, 353 GHz", "Q, 353 GHz", "U, 353 GHz"]
    assert [type(image.norm) for image in images(figure)] == [LogNorm, Normalize, AsinhNorm]
    assert images(figure)[1].norm(0) == 0.5
    assert "µK" in images(figure)[0].colorbar.ax.get_ylabel()
    np.testing.assert_array_equal(shown(figure), data[0, 1])
    assert len(maps.plot().axes) == 6

    own = Figure()
    assert maps[1].plot("Q", 150, limits=(-1, 2), ax=own.subplots()) is own
    assert images(own)[0].get_clim() == (-1, 2)
    np.testing.assert_array_equal(shown(own)[0], data[1, 0, 1])


@pytest.mark.parametrize(
    "values",
    [np.zeros((4, 4)), np.full((4, 4), np.nan), np.ones((1, 1)), 1e22 * RNG.lognormal(size=(9, 9))],
)
def test_odd_maps_are_drawn(values):
    assert Maps(values, fields=[r"$\frac$"], unit="$^$").plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"fields": "E"}, "no field E"),
        ({"freqs": 100}, "no band at 100"),
        ({"stretch": "sqrt"}, "stretch"),
        ({"limits": 3}, "limits"),
        ({"stretch": "log", "limits": (-1, 1)}, "positive"),
        ({"cmap": "dust"}, "colour map"),
        ({"ax": Figure().subplots()}, "one map"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises(DustgenError, match=message):
        Maps(RNG.normal(size=(3, 8, 8)), fields="IQU", freqs=353).plot(**keywords)


def test_maps_side_by_side_share_their_colours():
    maps = Maps(RNG.normal(size=(2, 8, 8)), fields="QU", freqs=353, unit="uK_RJ")
    figure = side_by_side({"one": maps, "ten": maps.replace(data=10 * maps.data)}, "U")
    first, second = images(figure)
    assert first.get_clim() == second.get_clim() and first.get_clim()[1] < 5
    np.testing.assert_array_equal(shown(figure)[1], 10 * maps.field("U")[0, 0])
    with pytest.raises(DustgenError, match="to_unit"):
        side_by_side({"one": maps, "other": maps.to_unit("uK_CMB")})


def test_a_lazy_set_is_shown_unloaded_and_plots_one_realisation():
    loaded = []

    def load(start, stop):
        loaded.append((start, stop))
        return np.ones((stop - start, 1, 1, 8, 8))

    lazy = LazyMaps(Maps(np.ones((8, 8))), 10**6, load)
    assert "1000000 realisations" in lazy._repr_html_() and not loaded
    lazy.plot()
    assert loaded == [(0, 1)]


def test_notebooks_show_facts_and_pictures_and_keep_text_as_text():
    named = Maps(RNG.normal(size=(32, 32)), fields=["<b>x"], unit="<script>")
    model = dustgen.Model(named)
    for page in named._repr_html_(), model._repr_html_():
        assert "&lt;b&gt;x" in page and "<b>" not in page and "<script>" not in page
    assert '<img src="data:image/png' in named._repr_html_()
    assert repr(model) == "<Model (default) of 1 × <b>x, 32×32, <script>>"
    assert "1.6, in place of 1.53" in dustgen.Galaxy(beta=1.6)._repr_html_()

    observation = dustgen.observe(dustgen.simulate(16, seed=0), "so_sat", r=0.03, seed=0)
    assert "r = 0.03" in observation._repr_html_() and "so_sat" in repr(observation)
    page = dustgen.separate(observation.data, "ilc")._repr_html_()
    assert "ilc" in page and "<img" in page


def test_the_galaxy_command_draws_its_sky(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["galaxy", "--nside", "16", "--set", "non_gaussianity=0", "--plot"]
    assert main([*command, "sky.png"]) == 0
    assert (tmp_path / "sky.png").read_bytes().startswith(b"\x89PNG")
    assert main([*command, "sky.png"]) == 2 and main([*command, "sky.txt"]) == 2
    assert "must be one of .png" in capsys.readouterr().err


def test_bandpowers_and_the_posterior_on_r_are_shown():
    sky = dustgen.observe("gaussian", "so_sat", nside=32, fields="QU", splits=2, seed=0)
    powers = dustgen.bandpowers(sky)
    curves = [line.get_ydata() for line in powers.plot("BB").axes[0].lines]
    np.testing.assert_array_equal(curves, [powers["BB"][0, band, band] for band in range(6)])
    assert "<img" in powers._repr_html_()
    fit = dustgen.constrain(powers, moments=False, draws=1000, seed=0)
    assert f"r = {fit.r[0]:.5f}" in fit._repr_html_()
