"""Construction of MRI operators from raw k-space, and reconstruction with them."""

import numpy as np
import pytest
import torch
from deepinv import physics
from scipy import ndimage

from pnp_wne import Doubt, ReconstructionWarning, operators, simulation, solve
from tests.helpers import compute_psnr, compute_relative_error, load_photo


def compute_centered_fft(images):
    return np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(images, (-2, -1)), norm="ortho"), (-2, -1))


def compute_nonuniform_dft(images, trajectory):
    """Evaluate the centered, orthonormal DFT of (..., H, W) images at (arms, samples, 2) frequencies, directly."""
    height, width = images.shape[-2:]
    frequencies = trajectory.reshape(-1, 2)
    row_factors = np.exp(-2j * np.pi * np.outer(frequencies[:, 0], np.arange(height) - height // 2) / height)
    column_factors = np.exp(-2j * np.pi * np.outer(frequencies[:, 1], np.arange(width) - width // 2) / width)
    samples = ((row_factors @ images) * column_factors).sum(-1) / np.sqrt(height * width)
    return samples.reshape(*images.shape[:-2], *trajectory.shape[:-1])


def convert_polar_trajectory(radii, angles):
    """Convert radii in cycles per pixel and (arms, samples) angles to coordinates in cycles per field of view."""
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=2) * SIZE


def build_radial_trajectory(spoke_count=38):
    return convert_polar_trajectory(np.arange(-96, 96) / 192, np.pi * np.arange(spoke_count)[:, None] / spoke_count)


def build_variable_density_spiral(arm_count=10, turn_count=2):
    radii = np.linspace(0, 0.5, 192 * turn_count, endpoint=False)
    turns = np.arange(arm_count)[:, None] / arm_count + turn_count * np.sqrt(2 * radii)
    return convert_polar_trajectory(radii, 2 * np.pi * turns)


def generate_complex_noise(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal((*shape, 2)) @ [1, 1j]


SIZE = (96, 96)
RNG = np.random.default_rng(0)
SUPPORT = ndimage.gaussian_filter(1.0 * (np.hypot(*((np.indices(SIZE) - 48) / [[[44]], [[41]]])) < 1), 0.7)
IMAGE = SUPPORT * (0.15 + 0.8 * load_photo(96)[0, 0].numpy())
MAPS = simulation.generate_coil_maps(8, SIZE, RNG)
COIL_IMAGES = MAPS * IMAGE * np.exp(0.5j * simulation.generate_smooth_field(SIZE, 1, RNG))
LINE_MASK = simulation.build_line_mask(SIZE, 3, 20)
FULL_KSPACE = compute_centered_fft(COIL_IMAGES) + 0.004 * generate_complex_noise(8, *SIZE)
KSPACE = FULL_KSPACE * LINE_MASK


def measure_psnr(kspace, expected=IMAGE, sigma=None, **arguments):
    return compute_psnr(abs(solve(operators.mri(kspace, **arguments), kspace, sigma=sigma).x), expected)


def simulate_non_cartesian_kspace(images, trajectory):
    kspace = compute_nonuniform_dft(images, trajectory)
    return kspace + 0.003 * generate_complex_noise(*kspace.shape)


def add_spike(kspace):
    corrupt = kspace.copy()
    corrupt[:, 20, 30] += abs(kspace).max()
    return corrupt


@pytest.fixture(scope="module")
def baseline_result():
    return solve(operators.mri(KSPACE), KSPACE)


@pytest.fixture(scope="module")
def baseline_psnr(baseline_result):
    return compute_psnr(abs(baseline_result.x), IMAGE)


def test_estimated_maps_match_true_maps_up_to_phase():
    estimated_maps = operators.mri(KSPACE).coil_maps[0].numpy()
    correlation = abs((estimated_maps * MAPS.conj()).sum(0))
    assert correlation[SUPPORT > 0.5].min() > 0.99


def test_sigma_is_estimated_from_kspace_periphery(baseline_result):
    assert baseline_result.sigma == pytest.approx(0.004, rel=0.3)


def test_image_is_zero_where_all_maps_are_zero():
    is_covered = SUPPORT > 0.01
    x = solve(operators.mri(KSPACE, maps=MAPS * is_covered), KSPACE).x
    assert not x[~is_covered].any()
    assert compute_psnr(abs(x), IMAGE) > 33


def test_noisy_coil_is_downweighted_with_or_without_noise_scan():
    mixing = 0.004 * np.diag([15, *[1] * 7]) @ (np.eye(8) + 0.3 * generate_complex_noise(8, 8, seed=2))
    noise = np.tensordot(mixing, generate_complex_noise(8, *SIZE), 1)
    kspace = (compute_centered_fft(COIL_IMAGES) + noise) * LINE_MASK
    covariance = mixing @ mixing.conj().T
    true_covariance_psnr = measure_psnr(kspace, sigma=operators.CoilCovariance(covariance))
    assert measure_psnr(kspace, noise=mixing @ generate_complex_noise(8, 500, seed=3)) > true_covariance_psnr - 0.5
    assert measure_psnr(kspace) > true_covariance_psnr - 1
    assert true_covariance_psnr > measure_psnr(kspace, sigma=covariance.trace().real ** 0.5 / 8**0.5) + 2


@pytest.mark.parametrize(
    ("kspace", "arguments", "max_psnr_loss"),
    [
        pytest.param(np.roll(FULL_KSPACE, 16, 1) * LINE_MASK, {}, 0.7, id="shifted echo"),
        pytest.param(np.roll(FULL_KSPACE, -24, 1) * LINE_MASK, {}, 1.2, id="far shifted echo"),
        pytest.param(np.fft.fft2(np.fft.ifft2(KSPACE.astype(np.complex64))), {}, 0.05, id="rounding errors"),
        pytest.param(add_spike(KSPACE), {}, 0.2, id="spike"),
        pytest.param(KSPACE + ~LINE_MASK, {"mask": LINE_MASK[0]}, 0.05, id="mask"),
        pytest.param(KSPACE, {"maps": MAPS}, 0.3, id="maps"),
        pytest.param(
            KSPACE,
            {"calibration": compute_centered_fft(1j * MAPS * SUPPORT)[:, 32:64, 36:60]},
            0.5,
            id="calibration scan",
        ),
    ],
)
def test_input_variant_matches_baseline(kspace, arguments, max_psnr_loss, baseline_psnr):
    assert measure_psnr(kspace, **arguments) > baseline_psnr - max_psnr_loss


def test_deepinv_operator_without_mask_matches_baseline(baseline_psnr):
    operator = physics.MultiCoilMRI(coil_maps=torch.tensor(MAPS), img_size=SIZE)
    assert compute_psnr(abs(solve(operator, KSPACE).x), IMAGE) > baseline_psnr - 0.3


def test_coil_compression_preserves_psnr(monkeypatch):
    maps = simulation.generate_coil_maps(32, SIZE, np.random.default_rng(0))
    kspace = (compute_centered_fft(maps * IMAGE) + 0.01 * generate_complex_noise(32, *SIZE)) * LINE_MASK
    compressed_psnr = measure_psnr(kspace)
    monkeypatch.setattr(operators.linear._coil_mixing, "MAX_COIL_COUNT", 32)
    assert compressed_psnr > measure_psnr(kspace) - 0.2


def test_aliased_anatomy_gets_two_map_sets():
    aliased_columns = (np.arange(96) - 16) % 64
    coil_images = np.stack([COIL_IMAGES[..., aliased_columns == column].sum(2) for column in range(64)], axis=2)
    full_kspace = compute_centered_fft(coil_images) + 0.002 * generate_complex_noise(*coil_images.shape)
    kspace = full_kspace * simulation.build_line_mask((96, 64), 2, 24)
    assert isinstance(operators.mri(kspace), operators.SoftSenseMRI)
    assert not isinstance(operators.mri(KSPACE), operators.SoftSenseMRI)
    assert measure_psnr(kspace, np.linalg.norm(coil_images, axis=0)) > 36


def test_maps_are_estimated_from_spiral_with_undersampled_center():
    arm_count = 8
    radii = np.linspace(0, 0.5, 1500, endpoint=False)
    turns = np.arange(arm_count)[:, None] / arm_count + radii * max(SIZE) / (2.5 * arm_count)
    trajectory = convert_polar_trajectory(radii, 2 * np.pi * turns)
    kspace = simulate_non_cartesian_kspace(COIL_IMAGES, trajectory)
    calibrated_psnr = measure_psnr(kspace, trajectory=trajectory, size=SIZE, calibration=FULL_KSPACE)
    assert measure_psnr(kspace, trajectory=trajectory, size=SIZE) > calibrated_psnr - 1.5


@pytest.mark.parametrize(
    ("images", "trajectory", "min_psnr", "sigma_tolerance"),
    [
        pytest.param(COIL_IMAGES, build_radial_trajectory(), 31, 0.7, id="radial"),
        pytest.param(COIL_IMAGES, build_variable_density_spiral(), 29, 0.7, id="spiral"),
        pytest.param(IMAGE, build_radial_trajectory(), 27, 6, id="radial, single coil"),
    ],
)
def test_non_cartesian_solve_is_accurate_and_equivariant_with_no_nufft_per_iteration(
    images, trajectory, min_psnr, sigma_tolerance, monkeypatch
):
    kspace = simulate_non_cartesian_kspace(images, trajectory)
    operator = operators.mri(kspace, trajectory=trajectory)
    nufft_calls = []

    def record_calls(method):
        def call_method(*arguments, **keywords):
            nufft_calls.append(method)
            return method(*arguments, **keywords)

        return call_method

    monkeypatch.setattr(operators.Nufft, "forward", record_calls(operators.Nufft.forward))
    monkeypatch.setattr(operators.Nufft, "adjoint", record_calls(operators.Nufft.adjoint))
    call_count_per_iteration = []
    result = solve(operator, kspace, callback=lambda *_: call_count_per_iteration.append(len(nufft_calls)))
    assert compute_psnr(abs(result.x), IMAGE) > min_psnr
    assert len(set(call_count_per_iteration)) == 1
    assert result.sigma == pytest.approx(0.003, rel=sigma_tolerance)

    scale = 1e-7j
    scaled_result = solve(operators.mri(scale * kspace, trajectory=trajectory), scale * kspace)
    assert compute_relative_error(scaled_result.x / scale, result.x) < 2e-3


def test_deepinv_3d_and_dynamic_operators_improve_on_zero_filling():
    frames = torch.tensor(np.stack([np.roll(IMAGE[::2, ::2], index // 2, 0) for index in range(8)])).float()
    x = torch.stack([frames, 0.3 * frames])[None]
    frame_masks = [simulation.build_line_mask((48, 48), 3, 8, index % 3) for index in range(8)]
    mask = torch.tensor(np.stack(frame_masks)).float()[None, None]
    maps = torch.tensor(MAPS[::2, None, ::2, ::2]).expand(-1, 8, -1, -1)[None]
    for operator in (
        physics.MRI(mask, img_size=(8, 48, 48), three_d=True),
        physics.MultiCoilMRI(mask, maps, img_size=(8, 48, 48), three_d=True),
        physics.DynamicMRI(mask, img_size=(8, 48, 48)),
    ):
        y = operator.A(x)
        assert compute_psnr(solve(operator, y, sigma=0.002).x, x) > compute_psnr(operator.A_adjoint(y), x) + 2


@pytest.mark.parametrize(
    ("kspace", "arguments", "expected_doubt"),
    [
        pytest.param(
            compute_centered_fft(IMAGE) * simulation.build_line_mask(SIZE, 2, 0), {}, Doubt.NO_CENTRE, id="no center"
        ),
        pytest.param(KSPACE, {"calibration": np.roll(FULL_KSPACE, 2, 0)}, Doubt.COILS_DISAGREE, id="permuted coils"),
        pytest.param(
            compute_centered_fft(np.stack([np.rot90(IMAGE, turns) for turns in range(4)])) * LINE_MASK,
            {},
            Doubt.COILS_DISAGREE,
            id="slices as coils",
        ),
    ],
)
def test_inconsistent_input_sets_diagnostic_flag(kspace, arguments, expected_doubt):
    with pytest.warns(ReconstructionWarning):
        result = solve(operators.mri(kspace, **arguments), kspace)
    assert expected_doubt in result.doubts


@pytest.mark.parametrize(
    ("kspace", "arguments", "message"),
    [
        (FULL_KSPACE.transpose(1, 2, 0), {}, r"\(H, W, coils\)"),
        (compute_nonuniform_dft(COIL_IMAGES, build_radial_trajectory()), {}, "trajectory"),
        (FULL_KSPACE, {"trajectory": np.zeros((5, 2))}, r"\(\.\.\., 2\)"),
        (FULL_KSPACE, {"trajectory": RNG.random((*SIZE, 2)) - 0.5}, "size / 2"),
        (FULL_KSPACE, {"noise": np.eye(8) + 0j}, "covariance"),
        (FULL_KSPACE, {"maps": MAPS[:3]}, "maps"),
        (FULL_KSPACE, {"mask": LINE_MASK[:5]}, "mask"),
        (FULL_KSPACE, {"size": 48}, "size is 48"),
        (FULL_KSPACE, {"maps": MAPS, "calibration": FULL_KSPACE}, "maps and calibration"),
        (FULL_KSPACE, {"mask": LINE_MASK, "trajectory": np.zeros((5, 2))}, "mask and trajectory"),
    ],
)
def test_invalid_argument_is_rejected(kspace, arguments, message):
    with pytest.raises(ValueError, match=message):
        operators.mri(kspace, **arguments)


def test_separate_reference_scan_unfolds_better_than_plain_sense():
    kspace = FULL_KSPACE * simulation.build_line_mask(SIZE, 2, 0)
    operator = operators.mri(kspace, calibration=FULL_KSPACE[:, 36:60, 36:60])
    # Each pixel is aliased with the one half a field of view away.
    encoding = operator.coil_maps[0].numpy().reshape(8, 96, 2, 48).transpose(1, 3, 0, 2)
    aliased_images = 2 * compute_centered_fft(kspace.conj()).conj()[..., :48]
    sense_x = np.einsum("yxpc,cyx->ypx", np.linalg.pinv(encoding), aliased_images).reshape(SIZE)
    assert compute_psnr(abs(solve(operator, kspace).x), IMAGE) > compute_psnr(abs(sense_x), IMAGE) > 40


def test_coil_compression_keeps_the_signal_of_small_coils_at_high_snr():
    positions = (np.indices(SIZE) - 48).reshape(2, -1).T @ [1, 1j]
    offsets = positions.reshape(SIZE) - 46 * np.exp(2j * np.pi * np.arange(16) / 16)[:, None, None]
    coil_images = IMAGE * np.exp(0.05j * abs(offsets)) / (1 + abs(offsets / 12) ** 2) ** 1.5
    coil_images /= np.linalg.norm(coil_images, axis=0).max()
    kspace = compute_centered_fft(coil_images) + 1e-4 * generate_complex_noise(16, *SIZE)
    expected = np.linalg.norm(coil_images, axis=0)
    assert measure_psnr(kspace * simulation.build_line_mask(SIZE, 2, 24), expected) > 60
