import numpy as np
import pytest

from pnp_wne import operators


def measure_fwhm(profile):
    """Return the full width at half maximum, in samples, with linear interpolation."""
    positions = np.linspace(0, len(profile) - 1, 100 * len(profile))
    is_above_half_maximum = np.interp(positions, np.arange(len(profile)), profile) > profile.max() / 2
    return is_above_half_maximum.sum() * positions[1]


@pytest.mark.parametrize("pixel_size", [0.03, 0.1])
def test_widefield_psf_has_theoretical_widths(pixel_size):
    aperture = 0.8
    wavelength = 0.5
    index = 1.33
    psf = operators.psf(aperture, wavelength, (0.2, pixel_size, pixel_size), index=index, shape=(21, 41, 41))
    lateral_fwhm = 0.514 * wavelength / aperture
    axial_fwhm = 0.886 * wavelength / (index - (index**2 - aperture**2) ** 0.5)
    assert np.unravel_index(psf.argmax(), psf.shape) == (10, 20, 20)
    assert pixel_size * measure_fwhm(psf[10, 20]) == pytest.approx(lateral_fwhm, rel=0.05)
    assert 0.2 * measure_fwhm(psf[:, 20, 20]) == pytest.approx(axial_fwhm, rel=0.05)


def test_confocal_psf_rejects_defocused_light_and_is_centered_on_coarse_pixels():
    widefield = operators.psf(1.4, 520, (300, 220, 220), kind="widefield", shape=(9, 16, 16))
    confocal = operators.psf(1.4, 520, (300, 220, 220), kind="confocal", shape=(9, 16, 16))
    assert widefield[1].sum() / widefield[4].sum() > 0.5
    assert confocal[1].sum() / confocal[4].sum() < 0.1
    np.testing.assert_allclose(confocal[:, 1:, 1:], confocal[::-1, :0:-1, :0:-1], atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1.4, 520, 0.1), "one unit"),
        ((1.6, 0.5, 0.1), "below the refractive index"),
        ((1, -1, 0.1), "wavelength"),
        ((1, 0.5), "spacing"),
    ],
)
def test_invalid_optical_parameters_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        operators.psf(*arguments)
