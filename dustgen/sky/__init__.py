"""Emission laws and their fitter, instruments, the simulated cloud and mock observations.

Notes
-----
Parameters of an observation
    Besides the spectral parameters of each component, with their defaults:

    - `dust` (1) multiplies the dust maps, and `dust.tilt` (0) is added to every pixel's β.
    - `dust.power` (28), `dust.slope` (−0.42) and `dust.bb_ee` (0.5) are for Gaussian dust: D_80 of
      BB at 353 GHz in µK_CMB², d ln D_ℓ / d ln ℓ, and BB / EE. Its TT is 60 EE, with a correlation
      of 0.36.
    - `synchrotron` (1.6) is D_80 of BB at 23 GHz in µK_CMB², with EE = 2 BB and D_ℓ ∝ ℓ^−0.6 (on
      the sphere, `synchrotron.slope`). `synchrotron.correlation` (0.2) is that with the dust, of
      which it so has some filaments. `synchrotron.scatter` (0) is the rms of its β.
    - `freefree` (2) is the mean of a log-normal emission measure.
    - `ame` (0.9) is its brightness at 22.8 GHz over the dust's at 353 GHz, in K_RJ.
    - `sz` (1) multiplies a Poisson field of clusters.
    - `co` (1) is in K km/s, where the dust is twice its mean. A delta band sees no CO.

    `dust_amplitude` applies one factor to all realisations, which so keep their scatter. To observe
    a set in parts, pass the factor that was printed to each part as the parameter `dust`.

Seeds
    Noise is independent between instruments, bands, fields and splits. A band's noise is the same
    whatever else is observed, and the mean of the splits does not depend on their number.
    `simulate`, `generate` and `observe` share no random numbers.

The file of an observation
    Its extras are `truth_cmb`, `truth_dust.beta` and so on, `hits`, and `split_1` onwards. The last
    split follows from the others, and `read_observation` gives them all. The truth has the dust's
    beam and the data's pixel window. `provenance["observation"]` (format 3) has the instrument,
    the parameters and the transfer function. Data are float32, so bands above about 4 THz need
    the unit MJy/sr.

An instrument's file
    A key at the top applies to every band, and only `freq` is required. `depth_i` defaults to
    `depth_p` / √2. `response` says what a bandpass multiplies: "intensity" (HFI and PySM; the
    default) or "brightness" (LFI and WMAP). `survey` lists fields such as
    `{ra = 0, dec = -57, width = 60, height = 20, edge = 10, hits = 1}`, in degrees. `depth_at` is
    "deepest" or "mean".

Bandpasses
    `bandpass` names a text, IPAC, ECSV or FITS table, relative to the TOML file. Its columns are
    found by name: `freq`, `nu`, `wavelength` or `wavenumber`, and `response`, `transmission` or
    `weight`. Units come from the header or the name, as in `freq_Hz` or `gain [dB]`, and columns
    with no names are GHz and linear response. `bandpass_unit` and `bandpass_column` override that.
    A band reads K_CMB as calibrated on the CMB, K_RJ on a flat spectrum, and MJy/sr on constant
    ν I_ν. Each is reduced to a quadrature rule of at most 24 nodes.

Continuing a spectrum
    With two bands T is 20 K unless given. Q / I and U / I follow their first moments in β and T,
    and maps with no positive intensity follow their mean spectrum. Against noise, a Wiener filter
    across the bands draws each pixel's spectrum towards the mean one. No pixels are mixed, so the
    noise of the bands' weighted mean stays. Noise of a few per cent hides the differences of β
    between pixels, and the error at 100 GHz can then be six times that noise, or four times if it
    is stated. Zero levels are mended where the fluctuations have the spectrum of dust and the
    means do not.

Limits
    `simulate` takes 16,384 pixels a side, 10⁷ clouds and 341 bands, and `observe` 1024 bands ×
    fields. TOML files and text tables may have 16 MB.
"""

from dustgen.sky.bands import Band
from dustgen.sky.cmb import cmb_spectra
from dustgen.sky.components import component
from dustgen.sky.continuation import continue_spectrum
from dustgen.sky.fitting import fit
from dustgen.sky.instruments import Instrument, instrument
from dustgen.sky.mbb import fit_mbb
from dustgen.sky.model import SkyModel
from dustgen.sky.observation import Observation, observe, read_observation
from dustgen.sky.observer import Observer
from dustgen.sky.scaling import dust_power

__all__ = [
    "Band",
    "Instrument",
    "Observation",
    "Observer",
    "SkyModel",
    "cmb_spectra",
    "component",
    "continue_spectrum",
    "dust_power",
    "fit",
    "fit_mbb",
    "instrument",
    "observe",
    "read_observation",
]
