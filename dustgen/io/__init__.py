"""NumPy, FITS, HEALPix and HDF5 files in and out.

These are the rules that `dustgen.read` and `dustgen.write` follow.

Notes
-----
What is read
    Of FITS images, which may be compressed: the HDUs named I, Q and U; else the one named IMAGE,
    SCI, SIGNAL or FLUX; else the first. Of a HEALPix table, RING or NESTED, whole or partial: the
    I, Q and U columns; else the first; with `axes="band"`, every column. An image of one axis is a
    HEALPix map if it has NSIDE, and ORDERING or NESTED. Of `.npz` and HDF5: the only array of
    maps, the one named `maps` or `data`, or those named I, Q and U. Their small arrays or
    attributes named as the options of `read` act as those, and pixell's HDF5 brings its WCS and
    is COSMO. Nothing is unpickled. An uncompressed set of over 2²⁴ values stays on disk.

Keywords
    Fields come from a STOKES axis, STOKES, EXTNAME or TTYPEn. Bands come from a FREQ or WAVE axis;
    from FREQ, RESTFRQ, WAVELNTH and the like, if their unit is stated or they are in Hz; from the
    bare wavelengths of Herschel and SOFIA; or from Commander's NU_REF. Units come from BUNIT or
    TUNITn. Beams come from BMAJ and BMIN (their geometric mean), FWHM with a unit, CASA's BEAMS
    table or AIPS's HISTORY. The convention comes from POLCCONV or POLCONV. What only one of a
    file's Stokes HDUs states holds for all.

Names
    I, Q, U, E and B have their physical meaning. `Q_STOKES`, `Stokes Q` and `Q_ML_FULL` are all Q,
    and TEMPERATURE beside them is I. Of several such sets the first is read, passing over maps of
    errors. A word of a file's name, as in `dust_353_Q.fits`, names its one field. A lone
    map is I if its unit is a surface brightness, or if it has a frequency and no unit. Others are
    called X0, X1 and so on. The last two axes of an array are y and x. The others are matched to
    fields and bands by their lengths, and a spare first axis counts realisations.

Options
    `unit`, `beam`, `beam_area` and `offset` take one value, one per file, or for a single file one
    per band or field. An empty item keeps the header's value, as in ",10,10". A single offset does
    not go to Q, U, E or B beside other fields. Options are refused if they cannot apply, if they
    call one Stokes parameter by another's name, or if they list the files' bands in another order.

Units
    The case of a prefix counts. Temperatures are converted at the nominal frequency, and
    `separate` applies each bandpass to the unit that a map came in. Plain mK takes the scale of
    the Stokes maps beside it, as WMAP needs. Several files take the first one's unit, or MJy/sr if
    the kinds differ or fluxes are regridded. Jy/pixel is converted by each pixel's own area.

Beam areas
    A beam is Gaussian unless `beam_area` is given or the map is SPIRE's, whose beams of 17.9″,
    24.2″ and 35.4″ have the areas of Herschel's pipeline: 469.35, 831.27 and 1804.31 arcsec². A
    map is SPIRE's if two of these are known and none disagrees: a header that names Herschel, the
    wavelength, and the beam to 14%.

Missing pixels
    NaN, infinities, BLANK, BAD_DATA and UNSEEN are masked. So is a customary sentinel, such as
    −999 or −32768, that stands far from the other values, and so are zeros that form a border or
    break off from the map. Sparse counts, and zeros that the map fades to, are kept. Smoothing to
    a common beam averages only valid pixels.

Masks
    A mask keeps the pixels where it is positive, so an apodised one keeps its whole slope. Ripples
    about zero count as zero. A HEALPix mask, or an image with a WCS, applies to any maps with a
    place on the sky, and any other array to maps of its shape. Under a finer mask, a pixel is kept
    if more than half of it is.

East
    East is where a WCS puts it. Without one it is on the left if the convention is IAU or COSMO,
    unless CDELT1 and CDELT2 have an angular unit and the same sign. For any other bare array it is
    on the right, so such an array goes to FITS with CDELT1 > 0 and with Q and U negated, which is
    COSMO for that image.

Patches
    They have north up, at least 32 pixels a side, and the sphere's pixel size at their centre.
    The interpolation is band-limited, and a patch may hold a pole. Power falls to 0.8 at
    ℓ = 2.3 nside and to 0.3 at 2.7 nside, and white noise keeps 0.76 of its rms. Around a source
    that no pixel resolves, a local mean takes over, so that it keeps its flux and does not ring.
    Maps of at most 256 whole numbers are labels, and take the nearest pixel. Only the pixels
    around the patch are loaded.

Projections
    An image keeps its pixels if they are within 2% of the stated square at its centre and 4% in
    the rms, or if it is TAN or STG about its reference point. Others are resampled by a quintic
    spline to pixels as wide as their longer side, which keeps the power to 1% up to 2/3 of the
    Nyquist frequency. The new grid depends only on the WCS and the shape, so maps of noise land
    on that of their data. Several spheres are averaged to the lowest nside, in the first frame.

Stored files
    Maps have format 2, and those of format 1 are read too. Extras are further FITS extensions, or
    lie in the HDF5 group `extras`. HDF5 holds Q and U in the pixel frame, and has an Adler-32
    checksum (gzip at level 0) for each 65,536 values. Editing the unit, beam or pixel size of a
    FITS file makes its noise unknown, since the values may have changed too.

Limits
    32,768 pixels a side; 1024 bands × fields; nside 65,536 for a patch; 999 HEALPix maps in a FITS
    table. 40 bytes a value must be free, which is checked from the header.
"""

from dustgen.io.output import MAP_SUFFIXES, RICH_SUFFIXES, atomic_output, check_output
from dustgen.io.reader import read, read_extras, read_samples
from dustgen.io.settings import ReadSettings
from dustgen.io.summary import describe
from dustgen.io.writer import write

__all__ = [
    "MAP_SUFFIXES",
    "RICH_SUFFIXES",
    "ReadSettings",
    "atomic_output",
    "check_output",
    "describe",
    "read",
    "read_extras",
    "read_samples",
    "write",
]
