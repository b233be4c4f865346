"""Power spectra and circulant matrices, against dense covariance matrices."""

import numpy as np
import pytest
import torch

from pnp_wne.operators import CirculantMatrix, CorrelatedNoise, Precision
from pnp_wne.operators.noise._spectrum import add_boundary_leakage, crop_spectrum
from tests.helpers import randn


def compute_filter_spectrum(kernel, size):
    return torch.fft.fftn(kernel, size).abs().square()[None, None]


def build_dense_covariance(spectrum):
    size = spectrum.shape[2:]
    transform = np.kron(*(np.fft.fft(np.eye(length), norm="ortho") for length in size))
    return torch.tensor((transform.conj().T @ np.diag(spectrum.flatten().numpy()) @ transform).real)


def compute_expected_periodogram(covariance, size):
    transform = np.kron(*(np.fft.fft(np.eye(length), norm="ortho") for length in size))
    return torch.tensor(np.diag(transform @ covariance.numpy() @ transform.conj().T).real).view(size)


@pytest.fixture
def spectrum():
    return compute_filter_spectrum(randn(3, 2, dtype=torch.float64), (9, 12)) + 0.1


@pytest.mark.parametrize("window", [np.s_[2:7, 3:11], np.s_[1::3, :], np.s_[4:5, 1:10:2]])
def test_crop_spectrum_equals_expected_periodogram_of_window(spectrum, window):
    indices = torch.arange(9 * 12).view(9, 12)[window]
    covariance = build_dense_covariance(spectrum)[indices.flatten()][:, indices.flatten()]
    cropped = crop_spectrum(spectrum, window)
    torch.testing.assert_close(cropped[0, 0], compute_expected_periodogram(covariance, indices.shape))
    torch.testing.assert_close(cropped.mean(), spectrum.mean())


def test_correlated_noise_crop_selects_channel_and_preserves_row_offsets():
    spectrum = torch.ones(1, 2, 1, 1, 20, dtype=torch.float64)
    spectrum[:, 1, ..., 0] += 20 * 4
    cropped = CorrelatedNoise(spectrum).crop(np.s_[1:2, 1:2, 2:5, 3:9, 4:12]).spectrum
    torch.testing.assert_close(cropped, spectrum.new_tensor([1 + 8 * 4, 1, 1, 1, 1, 1, 1, 1]).view(1, 1, 1, 1, 8))


def test_boundary_leakage_bounds_periodogram_of_nonperiodic_noise():
    kernel = torch.ones(2, 4, dtype=torch.float64)
    periodogram = crop_spectrum(compute_filter_spectrum(kernel, (40, 48)), np.s_[:10, :12])
    periodic_spectrum = compute_filter_spectrum(kernel, (10, 12))
    torch.testing.assert_close(add_boundary_leakage(periodic_spectrum), periodic_spectrum.maximum(periodogram))


def test_boundary_leakage_leaves_white_noise_with_row_and_column_offsets_unchanged():
    spectrum = torch.ones(1, 1, 11, 12, dtype=torch.float64)
    spectrum[..., 0] += 300
    spectrum[..., 0, :] += 50
    torch.testing.assert_close(add_boundary_leakage(spectrum), spectrum)


@pytest.mark.parametrize("size", [(6, 7), (7, 6)])
def test_circulant_matrix_symmetrizes_spectrum_and_equals_dense_matrix(size):
    spectrum = randn(1, 1, *size, dtype=torch.float64).square()
    matrix = CirculantMatrix.from_spectrum(spectrum)
    flattened = randn(2, 1, 1, 42, dtype=torch.float64)
    torch.testing.assert_close(matrix.multiply(flattened), flattened @ build_dense_covariance(spectrum))
    torch.testing.assert_close(matrix.compute_mean_eigenvalue(), spectrum.mean()[None])


@pytest.mark.parametrize("has_missing_entries", [False, True])
def test_whiten_residual_gives_white_noise_of_rms_sigma(has_missing_entries):
    spectrum = compute_filter_spectrum(torch.ones(3, 3), (96, 96)) + 0.3
    noise = CirculantMatrix.from_spectrum(spectrum.sqrt()).multiply(randn(1, 1, 96, 96))
    mask = randn(1, 1, 96, 96, seed=1) < 2 if has_missing_entries else torch.ones(1, 1, 1, 1, dtype=torch.bool)
    precision = Precision.from_spectrum(spectrum, noise)
    whitened = precision.whiten_residual(noise * mask, mask) / precision.rms_sigma
    assert precision.rms_sigma.item() == pytest.approx(9.3**0.5)
    assert whitened.std().item() == pytest.approx(1, abs=0.06)
    assert abs((whitened[..., 1:] * whitened[..., :-1]).mean()) < 0.06
