"""The dust of our Galaxy, with no example: Planck's large scales, and drawn small ones.

1. `realisation` draws a texture, which is the dear part and depends on no parameter.
2. `anchor` holds the large scales, and the local strength of the small ones.
3. `layers` lays both on one grid.
4. `stokes` adds them, with the power spectra that the parameters ask for.
5. `indices` gives β and T.

`galaxy` puts these together, and `dust_sky` takes the result to any band.

Notes
-----
The texture
    Under a `non_gaussianity` of 1 it is mixed with a Gaussian field. Beyond 1, it only grows
    stronger on clouds. It changes I by at most a factor of about 5, and P/I stays under 0.3. β and
    T pass from Planck's maps to the texture over ℓ = 35 to 64.

Spectra
    TT is steeper than `slope` by 0.1. The cleanest sky has a lower BB / EE than `bb_ee`, as in
    Planck's maps. With Planck's large scales, EE and BB follow its bandpowers over ℓ = 40 to 100.
    `decorrelation` alone sets how far the emission spectrum of Q and U varies.

Synchrotron
    I is measured up to ℓ = 64, and Q and U up to 40. Beyond, C_ℓ goes as ℓ^−3 in log I and as
    ℓ^−2.6 in P/I. Its texture is ρ times the dust's, plus √(1 − ρ²) times the dust's from another
    part of the sky. On a footprint or a patch that part was not drawn by a descent, so the
    synchrotron is nearer to Gaussian. Its β varies by 0.06, on large scales only. In Python it
    comes from `galaxy.foregrounds.sample_foregrounds` or `dustgen.pysm.Synchrotron`.

Stored realisations and exports
    A store has a file for each seed, number, nside, footprint and patch. Exports, from
    `galaxy.export.export`, are RING, Galactic and COSMO, and 0 outside a footprint. The maps of
    bands are in K_CMB, but state their unit as K, which TOAST can parse.
"""

from dustgen.galaxy.dust_sky import DustSky
from dustgen.galaxy.galaxy import Galaxy
from dustgen.galaxy.realisation import Realisation
from dustgen.galaxy.settings import PARAMETERS, GalaxySettings, Parameter

__all__ = ["PARAMETERS", "DustSky", "Galaxy", "GalaxySettings", "Parameter", "Realisation"]
