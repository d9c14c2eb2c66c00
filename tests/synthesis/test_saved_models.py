"""Models as files, models of many examples, and a model's loss in one's own code."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from astropy.wcs import WCS

import dustgen
from dustgen import DustgenError, Maps, Model
from dustgen.cli import main
from dustgen.synthesis import generate_ensemble


def lognormal(seed, shape=(32, 32), contrast=0.5, n=1):
    white = np.random.default_rng(seed).normal(size=(n, 1, 1, *shape))
    k = np.hypot(*np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"))
    field = np.fft.ifft2(np.fft.fft2(white) * (k > 0) / (k + 0.1) ** 1.5).real / 5
    values = np.exp(np.reshape(contrast, (-1, 1, 1, 1, 1)) * field)
    return Maps(values, fields="I", pixel_size=5, periodic=True)


def on_the_sky(bands):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.cdelt = ["GLON-TAN", "GLAT-TAN"], [-0.1, 0.1]
    values = bands.data[0, :, :, :28].copy()
    values[..., 5:9, 5:9] = np.nan
    about = {"freqs": bands.freqs, "unit": "MJy/sr", "beam": 10, "noise": 1e-6, "wcs": wcs}
    return Maps(values, fields="IEB", axes="band,field", **about).to_unit("uK_RJ")


@pytest.mark.parametrize("case", ["default", "paper", "gaussian", "sky", "many", "continued"])
def test_a_loaded_model_gives_the_same_realisations_to_the_bit(case, bands, tmp_path):
    example, settings = {
        "default": (bands[0], {}),
        "paper": (lognormal(0), {"model": "paper"}),
        "gaussian": (lognormal(0), {"model": "gaussian", "scatter": "natural"}),
        "sky": (on_the_sky(bands), {"size": 24}),
        "many": ([lognormal(0, n=2), lognormal(1, (24, 40))], {}),
        "continued": (bands[0], {"out_freqs": [100, 150]}),
    }[case]
    model = Model(example, iterations=3, device="cpu", **settings)
    before = model.sample(3, seed=4)
    model.save(tmp_path / "model.h5")
    after = Model.load(tmp_path / "model.h5", device="cpu").sample(3, seed=4)
    assert np.array_equal(after.data, before.data) and after.digest() == before.digest()
    assert (
        after.provenance == before.provenance and after.to_array().shape == before.to_array().shape
    )
    assert (after.handedness, after.calibrations) == (before.handedness, before.calibrations)
    assert (after.noise is None) == (before.noise is None)


@pytest.fixture(scope="module")
def saved(cloud, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.h5"
    Model(cloud[0], iterations=2).save(path)
    return path


def test_a_model_holds_no_pixels_and_does_not_grow_with_its_examples(tmp_path):
    sizes = []
    for count in (1, 3, 60):
        Model(lognormal(0, (30, 34), n=count)).save(tmp_path / f"{count}.h5")
        sizes.append((tmp_path / f"{count}.h5").stat().st_size)
        with h5py.File(tmp_path / f"{count}.h5") as file:
            shapes = []
            file.visititems(lambda _, item, to=shapes: to.append(getattr(item, "shape", ())))
        assert not any({30, 34} <= set(shape) or 30 * 34 in shape for shape in shapes)
    assert max(sizes) < 1.1 * min(sizes)


def test_a_loaded_model_takes_other_sizes_settings_and_given_maps(saved, cloud):
    model = Model.load(saved, scatter="none", iterations=1)
    assert model.sample(seed=0, size=(16, 100)).shape == (16, 100)
    given = Maps(cloud.field("I")[1, 0], fields="I")
    assert np.array_equal(model.sample(seed=0, given=given).field("I"), given.field("I"))
    with pytest.raises(DustgenError, match="J shapes the fit"):
        Model.load(saved, J=2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("cut", "damaged"),
        ("value", "checksum"),
        ("newer", "upgrade dustgen"),
        ("maps", "not a model"),
        ("absent", "no such file"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(saved, cloud, tmp_path, damage, message):
    path = tmp_path / "model.h5"
    if damage == "maps":
        dustgen.write(cloud, path)
    elif damage != "absent":
        path.write_bytes(saved.read_bytes()[: 50_000 if damage == "cut" else None])
    if damage in ("value", "newer"):
        with h5py.File(path, "r+") as file:
            file["model/target/mean/spectrum.rings"][0, 0, 3] += 1
            file.attrs["format_version"] += damage == "newer"
    with pytest.raises(DustgenError, match=message):
        Model.load(path)


def test_commands_fit_inspect_and_generate_from_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, maps in (("a.fits", lognormal(0)), ("b.fits", lognormal(1, (40, 24)))):
        dustgen.write(maps, name)
    assert main(["fit", "a.fits", "b.fits", "--iterations", "2", "-o", "model.h5"]) == 0
    assert main(["inspect", "model.h5"]) == 0
    assert capsys.readouterr().out.count("examples") == 2
    for output in ("set/", "one.h5"):
        assert main(["generate", "model.h5", "-n", "2", "--seed", "3", "-o", output]) == 0
    model = Model([dustgen.read("a.fits"), dustgen.read("b.fits")], iterations=2)
    assert np.array_equal(dustgen.read("one.h5").data, model.sample(2, 3).data)
    # A set draws whole batches, and the batch sets the rounding.
    batch = json.loads(Path("set/manifest.json").read_text())["batch"]
    assert np.array_equal(dustgen.read("set").data, model.sample(batch, 3, batch=batch).data[:2])
    assert main(["generate", "model.h5", "--beam", "5", "-o", "other.h5"]) == 2
    assert "--beam is for maps" in capsys.readouterr().err


@pytest.mark.parametrize("count", [12, 50])
def test_scatter_includes_the_spread_between_examples(count):
    contrasts = 0.5 * np.exp(0.3 * np.random.default_rng(1).normal(size=count))
    examples = lognormal(0, contrast=contrasts, n=count)

    def log_contrast(maps):
        return np.log(np.diff(np.log(maps.data)).std((1, 2, 3, 4)))

    true, many = log_contrast(examples), log_contrast(Model(examples, iterations=10).sample(48, 0))
    assert many.std() == pytest.approx(true.std(), rel=0.25)
    assert many.mean() == pytest.approx(true.mean(), abs=0.35 * true.std())
    assert log_contrast(Model(examples[0], iterations=10).sample(8, 0)).std() < 0.4 * true.std()


def test_the_bins_of_many_examples_scatter_as_independently_as_theirs_do():
    examples = lognormal(0, n=200)
    model = Model(examples)

    def coherence(deviations):
        """The variance of the sum of standardised bins, which is their number if independent."""
        bins = deviations.flatten(1).double()
        bins = bins[:, bins.norm(dim=0) > 1e-3]
        return float((bins / bins.norm(dim=0)).sum(1).square().sum())

    true = model.statistics(examples)["spectrum.rings"].clamp_min(1e-30).log()
    kept = model.fitted.target.between["spectrum.rings"]
    assert coherence(kept) == pytest.approx(coherence(true - true.mean(0)), rel=0.15)


def test_examples_in_other_units_are_converted_and_unlike_ones_refused():
    first, second = (lognormal(seed).replace(units=("MJy/sr",), freqs=(353.0,)) for seed in (0, 1))
    means = [Model([first, x]).fitted.target.mean for x in (second, second.to_unit("Jy/sr"))]
    torch.testing.assert_close(*(mean["spectrum.rings"] for mean in means), rtol=1e-3, atol=0)
    for changes, cause in (({"pixel_size": 6}, "pixel size"), ({"fields": ("E",)}, "fields")):
        with pytest.raises(DustgenError, match=f"differ in their {cause}"):
            Model([first, second.replace(**changes)])


def test_the_loss_is_zero_on_the_example_and_can_be_lowered_by_other_code(cloud):
    model, array = Model(cloud[0]), torch.tensor(cloud.data)
    losses = model.loss(array)
    assert losses[0] < 1e-4 * losses[1]
    assert model.loss(cloud[1]).item() == pytest.approx(losses[1].item(), rel=1e-4)
    samples = model.sample(2, seed=0, size=32)
    assert model.statistics(samples)["scattering.0.norms"].shape == (2, 3, 4, 3)

    change = torch.zeros_like(array[1], dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.Adam([change], 0.01)
    for _ in range(30):
        optimiser.zero_grad()
        loss = model.loss(array[1] * change.exp())
        loss.backward()
        optimiser.step()
    assert loss < 0.5 * losses[1]
    with pytest.raises(DustgenError, match="expected"):
        model.loss(array[:, :, :2])


def test_the_loss_takes_any_clear_order_of_axes_and_refuses_an_unclear_one(cloud):
    array = np.concatenate([lognormal(seed).data[0] for seed in range(4)]).reshape(2, 2, 32, 32)
    model = Model(Maps(array, fields="X0,X1", freqs=(200, 300), axes="field,band"))
    with pytest.raises(DustgenError, match="order of the axes is unclear"):
        model.loss(array)
    assert model.loss(array, axes="field,band") < 1e-6
    assert model.loss(array.swapaxes(0, 1), axes="band,field") < 1e-6

    model, upside_down = Model(cloud[0]), cloud.data[0, 0, :, ::-1].astype(">f8")
    assert model.loss(upside_down[:, ::-1]) < 1e-6
    with pytest.raises(DustgenError, match="one Maps, or a real tensor"):
        model.loss([cloud, cloud])


def test_the_loss_of_maps_takes_the_holes_and_blanks_of_each_as_the_fit_does():
    data = lognormal(0, (48, 48), n=2).data
    data[0, ..., :16], data[1, ..., 30:40, 30:40] = 0, np.nan
    maps = Maps(data, fields="I", pixel_size=5, periodic=False)
    model = Model(maps[0])
    losses = model.loss(maps)
    assert losses[0] < 1e-6 and losses[1] == model.loss(maps[1])
    assert len(model.statistics(maps)["spectrum.rings"]) == 2


def test_complete_maps_in_a_given_stack_come_back_as_they_are(tmp_path):
    model, given = Model(lognormal(0), iterations=2), lognormal(1, n=10)
    data = given.data.copy()
    data[1, ..., 4:9, 4:9] = np.nan
    known, holed = np.isfinite(data), given.replace(data=data)
    generate_ensemble(model, 10, tmp_path, given=holed, batch=2)
    for drawn in (model.sample(given=holed).data, dustgen.read(tmp_path)[:].data):
        assert np.isfinite(drawn).all() and np.array_equal(drawn[known], data[known])
    with pytest.raises(DustgenError, match="nothing to draw"):
        model.sample(given=given)


def test_a_saved_model_and_the_options_for_given_maps(cloud, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    intensity = cloud.field("I")[:2, 0, :32, :32]
    dustgen.write(Maps(intensity[0], fields="I", pixel_size=cloud.pixel_size), "i.fits")
    np.save("stack.npy", intensity)
    Model(cloud[0], size=48, iterations=1, given_lmax=200).save("sized.h5")
    Model(cloud[0], iterations=1).save("plain.h5")

    assert main(["inspect", "sized.h5"]) == 0
    assert "realisations of 48×48" in capsys.readouterr().out
    assert main(["generate", "sized.h5", "--given", "i.fits", "-o", "a.h5"]) == 0
    assert dustgen.read("a.h5").shape == (32, 32)
    assert main(["generate", "sized.h5", "--given", "i.fits", "--size", "48", "-o", "b.h5"]) == 2
    assert "would be 32x32" in capsys.readouterr().err

    command = ["generate", "plain.h5", "--given-fields", "I", "-o", "c.h5"]
    assert main(command) == 2
    assert main([*command, "--given", "stack.npy", "--axes", "realisation"]) == 0
    assert np.array_equal(dustgen.read("c.h5").field("I")[:, 0], intensity)


def test_a_released_model_file_still_means_what_it_did():
    folder = Path(__file__).parent / "released"
    model = Model.load(folder / "model_format_1.h5")
    example = dustgen.read(folder / "model_format_1_example.h5")
    assert model.loss(example).item() < 1e-6
    before, after = model.sample(seed=0).provenance["loss"]
    assert after < 0.2 * before


def test_a_statistic_with_no_weight_is_not_fitted(tmp_path):
    example, path = lognormal(0), tmp_path / "model.h5"
    model = Model(example, iterations=2, emphasis={"patterns": 0})
    assert not [name for name in model.statistics(example) if name.startswith("patterns")]
    model.save(path)
    np.testing.assert_array_equal(Model.load(path).sample(seed=1).data, model.sample(seed=1).data)
    with pytest.raises(DustgenError, match="emphasis of 0 on patterns"):
        Model.load(path, emphasis={"patterns": 100})
