"""Recognition of a Bayer mosaic from its values.

A mosaic is the luminance plus two color differences, which are modulated onto three carriers at the Nyquist frequency:
`(-1)^(i + j)`, and `(-1)^i` and `(-1)^j` with equal amplitudes. Every other structure that reaches these frequencies,
such as an edge, a line, a grid, banding or a hot pixel, is as strong at other high frequencies.
"""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

# In pixels per axis. Spectra are averaged over tiles, of which there are at most this many per axis and in total.
_MIN_IMAGE_SIZE = 24
_TILE_SIZE = 128
_MAX_TILES_PER_AXIS = 3
_MAX_TILE_COUNT = 9
# In cycles per pixel. The color differences occupy this distance from each carrier.
_CHROMA_BANDWIDTH = 1 / 8
# A carrier's amplitude must be this multiple of the largest one outside those bands, and this fraction of the largest
# one inside them.
_MIN_PEAK_RATIO = 1.6
_MIN_IN_BAND_RATIO = 0.7
# As a multiple of the mean amplitude outside the bands.
_MAX_SUBHARMONIC_RATIO = 6
# As a fraction of the largest possible amplitude. A weaker carrier is below a tenth of the noise, and harmless.
_MIN_AMPLITUDE = 0.05
# A dark field shows its colors only at its sources, so the test is repeated on this brightest fraction of the pixels.
_BRIGHT_FRACTION = 0.04
# An ordered dither has the same carriers. The standard deviation of its two levels, relative to their difference, is
# below the first value, and pixels two columns apart differ in level more often than the second.
_MAX_HALFTONE_LEVEL_STD = 0.12
_MIN_HALFTONE_TRANSITION_FRACTION = 0.02
# The color differences are taken to be constant within blocks of this many pixels per axis.
_BLOCK_SIZE = 8
# The correlation between the two axial carriers that determines the diagonal of the green pixels.
_MIN_AXIAL_CORRELATION = 0.7


def list_tile_windows(shape: tuple[int, int, int]) -> list[tuple[int, slice, slice]]:
    """Choose the tiles of a stack of planes from which a mosaic is recognized.

    Args:
        shape: The number of planes, their height and their width.

    Returns:
        The plane index, rows and columns of evenly spread tiles. They start at even coordinates, and their height and
        width are multiples of `_BLOCK_SIZE`. There are none if the planes are too small.
    """
    if min(shape[1:]) < _MIN_IMAGE_SIZE:
        return []
    axis_windows = []
    for length in shape[1:]:
        size = min(_TILE_SIZE, length - length % _BLOCK_SIZE)
        count = min(_MAX_TILES_PER_AXIS, length // size)
        starts = [2 * ((length - size) * (2 * index + 1) // (4 * count)) for index in range(count)]
        axis_windows.append([slice(start, start + size) for start in starts])
    windows = list(itertools.product(axis_windows[0], axis_windows[1]))
    count = min(_MAX_TILE_COUNT, shape[0] * len(windows))
    return [(index * shape[0] // count, *windows[index % len(windows)]) for index in range(count)]


def _compute_local_ranks(tiles: NDArray[Any]) -> NDArray[np.float32]:
    """Return, for (N, H, W) tiles, the fraction of four directions along which a pixel is a maximum, less the minima.

    This high-pass filter is independent of the units, bounds the influence of outliers, and is zero on ramps and on
    repeated pixels. A NaN neighbor is left out of the comparison.
    """
    _, height, width = tiles.shape
    padded = np.pad(tiles, ((0, 0), (1, 1), (1, 1)), constant_values=np.nan)
    ranks = np.zeros(tiles.shape, np.int8)
    for row, column in ((0, 0), (0, 1), (0, 2), (1, 0)):
        first = padded[:, row : row + height, column : column + width]
        second = padded[:, 2 - row : 2 - row + height, 2 - column : 2 - column + width]
        ranks += tiles > np.fmax(first, second)
        ranks -= tiles < np.fmin(first, second)
    return np.divide(ranks, 4, dtype=np.float32)


def _compute_rms_spectrum(tiles: NDArray[np.float32], shape: tuple[int, int]) -> NDArray[np.float32]:
    """Return the RMS over (N, H, W) tiles of the modulus of their `rfft2`, padded to `shape`."""
    amplitude: NDArray[np.float32] = np.sqrt(np.square(np.abs(fft.rfft2(tiles, shape))).mean(0))
    return amplitude


def _has_carriers(ranks: NDArray[np.float32], weights: NDArray[np.bool_]) -> bool:
    """Test whether the spectrum of the (N, H, W) `ranks`, restricted to `weights`, peaks at the carriers."""
    count, height, width = ranks.shape
    ranks = ranks * weights
    phase_sums = ranks.reshape(count, -1, 2, width).sum(1).reshape(count, 2, -1, 2).sum(2)
    (_, column_carrier), (row_carrier, diagonal_carrier) = _compute_rms_spectrum(phase_sums, (2, 2))
    carrier = max(diagonal_carrier, min(row_carrier, column_carrier))
    if carrier <= _MIN_AMPLITUDE * weights.sum() / count:
        return False

    # Without the padding, the harmonics of a grid could fall between the frequency samples.
    amplitude = _compute_rms_spectrum(ranks, (2 * height, 2 * width))
    rows = np.abs(fft.fftfreq(2 * height))[:, None]
    columns = fft.rfftfreq(2 * width)
    is_high = np.maximum(rows, columns) >= 0.25
    is_in_band = np.maximum(np.minimum(rows, 0.5 - rows), np.minimum(columns, 0.5 - columns)) < _CHROMA_BANDWIDTH
    background = amplitude[is_high & ~is_in_band]
    is_centered = carrier >= _MIN_IN_BAND_RATIO * amplitude[is_high & is_in_band].max()
    # A pattern with a period of 4 pixels may be strongest at the carriers, but it has lower harmonics too.
    is_period_4 = is_high & ~is_in_band & (4 * rows % 1 == 0) & (4 * columns % 1 == 0)
    has_subharmonic = amplitude[is_period_4].max() > _MAX_SUBHARMONIC_RATIO * background.mean()
    return bool(is_centered and not has_subharmonic and carrier > _MIN_PEAK_RATIO * background.max())


def _is_halftone(tiles: NDArray[Any], is_valid: NDArray[np.bool_]) -> bool:
    """Test whether (N, H, W) tiles have two levels, which alternate even among the pixels of one color."""
    tiles = tiles.clip(*np.quantile(tiles[is_valid], (_BRIGHT_FRACTION, 1 - _BRIGHT_FRACTION)))
    values = tiles[is_valid]
    if values.min() == values.max():
        return False
    is_high = tiles > values.mean()
    high = values[is_high[is_valid]]
    low = values[~is_high[is_valid]]
    if max(high.std(), low.std()) > _MAX_HALFTONE_LEVEL_STD * (high.mean() - low.mean()):
        return False
    is_pair = is_valid[..., 2:] & is_valid[..., :-2]
    is_transition = is_pair & (is_high[..., 2:] != is_high[..., :-2])
    return bool(is_transition.sum() > _MIN_HALFTONE_TRANSITION_FRACTION * is_pair.sum())


def _select_bright_pixels(tiles: NDArray[Any], is_valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the valid pixels of the 2 x 2 cells that have the brightest neighborhoods, shape (N, H, W)."""
    values = np.where(is_valid, tiles, -np.inf)
    # Unlike a mean, this order statistic ignores one hot or missing pixel in a cell.
    upper = np.maximum(values[:, ::2], values[:, 1::2])
    cells = np.minimum(upper[..., ::2], upper[..., 1::2])
    cells = ndimage.maximum_filter(cells, (1, 3, 3))
    is_bright = cells >= np.quantile(cells, 1 - _BRIGHT_FRACTION, method="lower")
    selected: NDArray[np.bool_] = is_valid & is_bright.repeat(2, 1).repeat(2, 2)
    return selected


def _correlate_axial_carriers(ranks: NDArray[np.float32]) -> float:
    """Correlate the local amplitudes of `(-1)^i` and `(-1)^j`: near 1 for RGGB and BGGR, and near -1 for the others."""
    count, height, width = ranks.shape
    cell_count = _BLOCK_SIZE // 2
    blocks = ranks.reshape(count, height // _BLOCK_SIZE, cell_count, 2, width // _BLOCK_SIZE, cell_count, 2).sum((2, 5))
    main_energy = np.square(blocks[:, :, 0, :, 0] - blocks[:, :, 1, :, 1]).sum()
    anti_energy = np.square(blocks[:, :, 0, :, 1] - blocks[:, :, 1, :, 0]).sum()
    return float((main_energy - anti_energy) / ((main_energy + anti_energy) or 1))


def find_bayer_patterns(tiles: NDArray[Any]) -> tuple[str, ...]:
    """List the Bayer patterns that are consistent with single-channel data.

    Args:
        tiles: The windows of `list_tile_windows`, shape (N, H, W), with NaN at unobserved pixels.

    Returns:
        No pattern if the data is not a mosaic. Otherwise the two patterns whose green pixels are on the right diagonal,
        because no data tells red from blue; followed by the other two if the diagonal is uncertain.
    """
    is_valid = np.isfinite(tiles)
    if not all(is_valid[:, row::2, column::2].any() for row, column in np.ndindex(2, 2)):
        return ()
    ranks = _compute_local_ranks(tiles)
    weights = is_valid
    if not _has_carriers(ranks, weights):
        weights = _select_bright_pixels(tiles, is_valid)
        if not _has_carriers(ranks, weights):
            return ()
    if _is_halftone(tiles, is_valid):
        return ()
    correlation = _correlate_axial_carriers(ranks * weights)
    patterns = ("RGGB", "BGGR", "GRBG", "GBRG") if correlation >= 0 else ("GRBG", "GBRG", "RGGB", "BGGR")
    return patterns[:2] if abs(correlation) > _MIN_AXIAL_CORRELATION else patterns
