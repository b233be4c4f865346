"""Reading k-space from arrays, fastMRI and BART files."""

import h5py
import numpy as np
import pytest
import scipy.io

from pnp_wne import io
from tests.io.synthetic_scans import (
    COIL_IMAGES,
    FULL_KSPACE,
    IMAGE_SHAPE,
    build_header,
    compute_centered_fft,
    generate_complex_noise,
)

# (slices, coils, H, W)
KSPACE = generate_complex_noise(2, 3, 16, 10).astype(np.complex64)


def read_all_slices(path, **options):
    return np.stack([kspace_slice.kspace for kspace_slice in io.read_kspace(path, **options)])


def write_bart(path, values):
    path.with_suffix(".hdr").write_bytes(f"# Dimensions\r\n{' '.join(map(str, values.shape))}\r\n".encode())
    path.write_bytes(values.astype("<c8").tobytes(order="F"))


def test_fastmri_multicoil_file_is_read_and_cropped_to_its_recon_matrix(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        header = build_header(encoded_matrix=(16, 10, 1), recon_matrix=(8, 10, 1))
        file.update(kspace=KSPACE, reconstruction_rss=abs(KSPACE[:, 0]), ismrmrd_header=header)
    np.testing.assert_array_equal(read_all_slices(tmp_path / "a.h5"), KSPACE)
    first_slice = next(io.read_kspace(tmp_path / "a.h5"))
    np.testing.assert_array_equal(first_slice.to_display_grid(KSPACE[0, 0]), KSPACE[0, 0, 4:12])


def test_fastmri_single_coil_file_has_slices_first(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["kspace"] = KSPACE[:, 0]
    np.testing.assert_array_equal(read_all_slices(tmp_path / "a.h5"), KSPACE[:, :1])


def test_bart_slice_dimension_is_read(tmp_path):
    write_bart(tmp_path / "a.cfl", KSPACE.transpose(2, 3, 1, 0).reshape(16, 10, 1, 3, *[1] * 9, 2))
    np.testing.assert_array_equal(read_all_slices(tmp_path / "a.cfl"), KSPACE)


def test_bart_volume_is_split_along_its_readout(tmp_path):
    write_bart(tmp_path / "a.cfl", compute_centered_fft(KSPACE, (0,)).transpose(0, 2, 3, 1))
    np.testing.assert_allclose(read_all_slices(tmp_path / "a.cfl"), KSPACE, atol=1e-5)


def test_truncated_bart_file_is_rejected(tmp_path):
    path = tmp_path / "a.cfl"
    write_bart(path, KSPACE.transpose(0, 2, 3, 1))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="header specifies 960 samples"):
        read_all_slices(path)


def test_numpy_and_matlab_axes_are_inferred(tmp_path):
    np.save(tmp_path / "a.npy", KSPACE)
    scipy.io.savemat(tmp_path / "v5.mat", {"data": KSPACE[0].transpose(1, 2, 0)})
    with h5py.File(tmp_path / "v73.mat", "w") as file:
        file["data"] = KSPACE[0].transpose(0, 2, 1).copy().view([("real", "f4"), ("imag", "f4")])
    np.testing.assert_array_equal(read_all_slices(tmp_path / "a.npy"), KSPACE)
    np.testing.assert_array_equal(read_all_slices(tmp_path / "v5.mat"), KSPACE[:1])
    np.testing.assert_array_equal(read_all_slices(tmp_path / "v73.mat"), KSPACE[:1])


def test_4d_matlab_array_requires_axes(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"data": KSPACE.transpose(2, 3, 1, 0)})
    np.testing.assert_array_equal(read_all_slices(tmp_path / "a.mat", axes="hwcs"), KSPACE)
    with pytest.raises(ValueError, match="--axes"):
        read_all_slices(tmp_path / "a.mat")


def test_trailing_coil_axis_is_inferred(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["kspace"] = FULL_KSPACE.transpose(1, 2, 0)
    np.save(tmp_path / "a.npy", FULL_KSPACE.transpose(1, 2, 0)[:, :, None])
    for name in ("a.h5", "a.npy"):
        np.testing.assert_array_equal(next(io.read_kspace(tmp_path / name)).kspace, FULL_KSPACE)


def test_3d_kspace_is_not_mistaken_for_slices(tmp_path):
    coil_volumes = np.hanning(12)[:, None, None] * COIL_IMAGES[:4, None]
    np.save(tmp_path / "a.npy", compute_centered_fft(coil_volumes, (1, 2, 3), norm="backward"))
    with pytest.raises(ValueError, match=r"3-D k-space.*cdhw"):
        next(io.read_kspace(tmp_path / "a.npy"))
    assert read_all_slices(tmp_path / "a.npy", axes="cdhw").shape == (12, 4, *IMAGE_SHAPE)


def test_fastmri_averages_are_merged_line_by_line(tmp_path):
    is_even = np.arange(10) % 2 == 0
    with h5py.File(tmp_path / "a.h5", "w") as file:
        averages = np.stack([(KSPACE + 1) * is_even, KSPACE * ~is_even, (KSPACE - 1) * is_even])
        file.update(kspace=averages, ismrmrd_header=build_header(encoded_matrix=(16, 10, 1)))
    np.testing.assert_allclose(read_all_slices(tmp_path / "a.h5"), KSPACE, atol=1e-6)


def test_bart_dimension_10_is_time_and_5_is_not(tmp_path):
    write_bart(tmp_path / "a.cfl", np.ones((16, 10, 1, 1, 1, 2, 1, 1, 1, 1, 3)))
    indices = [(entry.frame_index, entry.volume_index) for entry in io.read_kspace(tmp_path / "a.cfl")]
    assert indices == [(0, 0), (1, 2), (2, 4), (0, 1), (1, 3), (2, 5)]


def test_bart_maps_keep_their_sets_and_stay_in_the_image_domain(tmp_path):
    maps = generate_complex_noise(4, 2, 3, 16, 10).astype(np.complex64)
    write_bart(tmp_path / "slices.cfl", maps.transpose(3, 4, 2, 1, 0).reshape(16, 10, 1, 3, 2, *[1] * 8, 4))
    write_bart(tmp_path / "volume.cfl", maps.transpose(0, 3, 4, 2, 1))
    np.save(tmp_path / "volume.npy", maps[:, 0].swapaxes(0, 1))
    np.testing.assert_array_equal(io.read_coil_maps(tmp_path / "slices.cfl"), maps)
    np.testing.assert_array_equal(io.read_coil_maps(tmp_path / "volume.cfl"), maps)
    np.testing.assert_array_equal(io.read_coil_maps(tmp_path / "volume.npy", "cdhw"), maps[:, :1])


@pytest.mark.parametrize(
    ("name", "shape", "trajectory_shape", "expected_shape"),
    [
        ("k.mat", (16, 5), (16, 5), (1, 1, 16, 5)),
        ("k.mat", (16, 5, 3), (16, 5), (1, 3, 16, 5)),
        ("k.mat", (80, 1), (80,), (1, 1, 1, 80)),
        ("k.npy", (3, 80), (80,), (1, 3, 1, 80)),
        ("k.npy", (2, 3, 5, 16), (5, 16), (2, 3, 5, 16)),
        ("k.npy", (2, 3, 5, 16), (2, 5, 16), (2, 3, 5, 16)),
    ],
)
def test_non_cartesian_axes_follow_from_the_trajectory(tmp_path, name, shape, trajectory_shape, expected_shape):
    scipy.io.savemat(tmp_path / "k.mat", {"data": generate_complex_noise(*shape)})
    np.save(tmp_path / "k.npy", generate_complex_noise(*shape))
    np.save(tmp_path / "t.npy", generate_complex_noise(*trajectory_shape))
    slices = list(io.read_non_cartesian_kspace(tmp_path / name, tmp_path / "t.npy"))
    assert np.shape([entry.kspace for entry in slices]) == expected_shape
    assert slices[-1].trajectory.shape == (*expected_shape[2:], 2)
    assert slices[-1].frame_index == (len(trajectory_shape) == 3)
