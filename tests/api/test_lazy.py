"""`solve` on Dask and Zarr arrays."""

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from deepinv import physics
from distributed import Client
from scipy import ndimage

from pnp_wne import Doubt, ReconstructionWarning, operators, solve
from pnp_wne.api import _tiled_solver
from pnp_wne.execution import _frame_windows, _sampling, _tiles
from tests.cluster import start_cluster
from tests.helpers import compute_psnr, compute_relative_error, generate_mask, generate_motion_kernel, load_photo

DENOISING = physics.Denoising()
TRUTH = load_photo(128)[0, 0, 40:80].numpy()
NOISE = np.random.default_rng(0).standard_normal(TRUTH.shape, np.float32)
NOISY = TRUTH + 0.05 * NOISE
CHUNKS = (40, 64)


@pytest.fixture(autouse=True)
def _tile_small_arrays(monkeypatch):
    monkeypatch.setattr(_tiles, "_MIN_CHUNK_LENGTHS", {2: 16, 3: 16})


@pytest.fixture
def solved_subproblems(monkeypatch):
    subproblems = []
    solve_subproblem = _tiled_solver.solve_subproblem
    monkeypatch.setattr(
        _tiled_solver, "solve_subproblem", lambda entry: subproblems.append(entry) or solve_subproblem(entry)
    )
    return subproblems


def simulate_measurement(name):
    """Return an operator, its measurement, and the image on the grid of the result."""
    if name == "blur":
        kernel = generate_motion_kernel(7).squeeze().numpy()
        return operators.blur(kernel), ndimage.convolve(TRUTH, kernel) + 0.01 * NOISE, TRUTH
    if name == "mask":
        mask = generate_mask(*TRUTH.shape, observed_fraction=0.7).numpy()
        return operators.inpainting(mask), mask * NOISY, TRUTH
    if name == "downsampling":
        truth = ndimage.zoom(TRUTH[:16], 2)
        return operators.downsampling(2), truth.reshape(16, 2, -1, 2).mean((1, 3)) + 0.02 * NOISE[:16], truth
    if name == "mosaic":
        colors = load_photo(128, True)[0, :, :64].numpy()
        rows, columns = np.indices(colors.shape[1:])
        truth = (colors * np.array([0.5, 1, 0.3])[:, None, None])[rows % 2 + columns % 2, rows, columns]
        return DENOISING, truth + 0.02 * np.random.default_rng(0).standard_normal(truth.shape), truth
    return DENOISING, NOISY, TRUTH


@pytest.mark.parametrize("name", ["denoising", "blur", "mask", "downsampling", "mosaic"])
def test_tiled_plane_is_as_accurate_as_one_pass(name):
    operator, y, truth = simulate_measurement(name)
    expected = solve(operator, y)
    lazy_result = solve(operator, da.from_array(y, (len(y), 64)))
    assert lazy_result.x.numblocks == (1, 2)
    (result,) = dask.compute(lazy_result)
    assert (result.x.dtype, lazy_result.x.dtype, lazy_result.x.shape) == (expected.x.dtype,) * 2 + (truth.shape,)
    assert compute_psnr(result.x, truth) > compute_psnr(expected.x, truth) - 0.1
    assert result.sigma == pytest.approx(expected.sigma, rel=0.02)
    assert result.misfit == pytest.approx(expected.misfit, rel=0.1)
    assert (result.method, result.bad_pixels, type(result.noise)) == (expected.method, 0, type(expected.noise))


def test_axes_channels_and_metrics_have_the_layout_of_numpy(solved_subproblems):
    frames = np.stack([NOISY[:16, :20], 3 * NOISY[16:32, :20]])
    y = np.stack([frames, 100 * frames[::-1]], -1).transpose(1, 0, 2, 3)
    expected = solve(DENOISING, y, axes="YIXC")
    (result,) = dask.compute(solve(DENOISING, zarr.create_array({}, data=y, dimension_names="yixc")))
    assert len(solved_subproblems) == 4
    assert compute_relative_error(result.x, expected.x) < 3e-3
    np.testing.assert_allclose(result.sigma, expected.sigma, rtol=1e-3)
    assert result.residuals.shape == expected.residuals.shape


def test_time_series_is_solved_in_the_windows_of_an_array_in_memory(monkeypatch):
    monkeypatch.setattr(_frame_windows, "MAX_FRAMES_PER_WINDOW", 8)
    noise = np.random.default_rng(0).standard_normal((9, 2, 16, 16), np.float32)
    y = np.stack([TRUTH[:16, :16], TRUTH[16:32, 16:32]]) + 0.05 * noise
    expected = solve(DENOISING, y, axes="TIYX", sigma=0.05)
    lazy_result = solve(DENOISING, da.from_array(y, (1, 1, 8, 8)), axes="TIYX", sigma=0.05)
    assert lazy_result.x.chunks == ((3, 3, 3), (1, 1), (16,), (16,))
    (result,) = dask.compute(lazy_result)
    np.testing.assert_array_equal(result.x, expected.x)
    np.testing.assert_array_equal(result.misfit, expected.misfit)


def test_tiles_share_the_noise_of_a_sample_without_its_blank_patches(solved_subproblems, monkeypatch):
    monkeypatch.setattr(_sampling, "_MAX_SAMPLE_SIZE", 4 * 32**2)
    monkeypatch.setattr(_sampling, "_PATCH_LENGTHS", {2: 32})
    y = np.hstack([NOISY, np.zeros_like(NOISY), np.full_like(NOISY, np.nan)])
    result = solve(DENOISING, da.from_array(y, CHUNKS))
    noise = result.noise.compute()
    assert not solved_subproblems
    assert noise.sigma == pytest.approx(0.05, rel=0.2)
    x = result.x.compute()
    assert (
        len({(float(entry.problem.noise_model.sigma), float(entry.problem.scale)) for entry in solved_subproblems}) == 1
    )
    assert compute_psnr(x[:, :128], TRUTH) > compute_psnr(NOISY, TRUTH) + 3
    np.testing.assert_allclose(x[:, 136:248], 0, atol=0.01)
    assert np.isnan(x[:, -64:]).all()


def test_image_is_analyzed_once_for_all_its_tiles(monkeypatch):
    samples = []
    estimate_statistics = _tiled_solver.estimate_statistics
    monkeypatch.setattr(
        _tiled_solver, "estimate_statistics", lambda sample: samples.append(sample) or estimate_statistics(sample)
    )
    x = solve(DENOISING, da.from_array(NOISY[:16], 64), sigma=0.05).x
    x.compute()
    assert (x.npartitions, len(samples)) == (2, 1)


def test_terabyte_graph_reads_nothing_and_a_slice_needs_only_its_tile(solved_subproblems):
    read_windows = []

    class CountingArray:
        shape = (2**29, 32, 32)
        dtype = np.dtype(np.uint16)
        ndim = 3

        def __getitem__(self, window):
            read_windows.append(window)
            return (1000 * NOISY[None, :32, :32] + 500).astype(np.uint16)

    y = da.from_array(CountingArray(), (2**20, -1, -1), name=False, meta=np.empty((0, 0, 0), np.uint16))
    assert y.nbytes == 2**40
    result = solve(DENOISING, y.reshape(2**9, 2**20, 32, 32), axes="IZYX")
    assert (result.x.shape, read_windows, solved_subproblems) == ((2**9, 2**20, 32, 32), [], [])

    frames = da.from_array(np.stack([NOISY[:16, :16]] * 50), (1, -1, -1))
    solve(DENOISING, frames, axes="IYX").x[7].compute()
    assert len(solved_subproblems) == 1


def test_cluster_gives_the_local_result_for_persisted_chunks():
    y = da.from_array((1000 * NOISY + 500).astype(np.uint16), CHUNKS)
    expected = solve(DENOISING, y).x.compute()
    with start_cluster() as cluster, Client(cluster):
        np.testing.assert_array_equal(solve(DENOISING, (y * 1).persist()).x.compute(), expected)


def test_doubt_is_a_warning_when_its_tile_is_computed():
    result = solve(DENOISING, da.from_array(NOISY[:16, :16]), sigma=50)
    with pytest.warns(ReconstructionWarning):
        assert Doubt.SIGMA_TOO_LARGE in result.doubts.compute()


def test_global_operator_is_solved_in_memory():
    operator = physics.BlurFFT((1, 16, 16), generate_motion_kernel(3).reshape(1, 1, 3, 3))
    y = NOISY[:16, :16]
    np.testing.assert_array_equal(solve(operator, da.from_array(y, 8)).x.compute(), solve(operator, y).x)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (da.zeros((9, 8, 8)), {}, "Specify its axes"),
        (da.zeros((8, 8)), {"sigma": np.ones((3, 3))}, "does not fit y"),
        (da.zeros((8, 8)), {"callback": print}, "omit callback"),
        (da.zeros((8, 8))[da.ones(8, dtype=bool)], {}, "compute_chunk_sizes"),
        (da.zeros((0, 8)), {}, "not empty"),
    ],
)
def test_invalid_argument_is_rejected_before_any_computation(y, options, message):
    with pytest.raises(ValueError, match=message):
        solve(DENOISING, y, **options)
