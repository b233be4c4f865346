"""The order, size and patient coordinates of the images from raw MRI files."""

import h5py
import nibabel
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from pnp_wne import restore_file
from tests.io.synthetic_scans import build_header, build_readout, build_readouts, compute_centered_fft, write_ismrmrd
from tests.restoration.test_mri import DISK, DISK_SPOKES, compute_nonuniform_dft

# The readout, phase and slice directions of an oblique scan, and its center, in LPS.
DIRECTIONS = Rotation.from_euler("xyz", [20, -35, 50], degrees=True).as_matrix()
CENTER = np.array([10.0, -20.0, 30.0])
FIELD_OF_VIEW = (32, 32, 3)


def reconstruct_nifti(path="a.mrd"):
    restore_file(path, "a.nii", "mri", sigma=0)
    return nibabel.load("a.nii")


def locate_centroid(image):
    """Return the LPS position of the centroid of the bright voxels."""
    values = image.get_fdata()
    return nibabel.affines.apply_affine(image.affine, ndimage.center_of_mass(values**4)) * [-1, -1, 1]


def write_slices(images, distances, repetition_count=1):
    readouts = []
    for repetition, index in np.ndindex(repetition_count, len(images)):
        pose = (CENTER + distances[index] * DIRECTIONS[2], *DIRECTIONS)
        kspace = compute_centered_fft(images[index], (0, 1))[None]
        readouts += build_readouts(kspace, range(16), pose=pose, slice=index, repetition=repetition)
    write_ismrmrd("a.mrd", readouts, build_header((16, 16, 1), None, FIELD_OF_VIEW, FIELD_OF_VIEW))


def test_interleaved_slices_are_sorted_and_spaced_by_their_positions():
    order = np.array([0, 2, 1])
    write_slices((1 + order[:, None, None]) * np.roll(DISK, (2, -1), (0, 1)), 6.0 * order, repetition_count=2)
    image = reconstruct_nifti()
    np.testing.assert_allclose(image.get_fdata()[10, 7], [[1, 1], [2, 2], [3, 3]], rtol=0.02)
    np.testing.assert_allclose(image.header.get_zooms()[:3], (2, 2, 6), rtol=1e-5)
    position = nibabel.affines.apply_affine(image.affine, (10, 7, 2)) * [-1, -1, 1]
    np.testing.assert_allclose(position, CENTER + [4, -2, 12] @ DIRECTIONS, atol=1e-3)


def test_slices_without_distinct_positions_keep_their_order_and_thickness():
    write_slices(np.stack([2 * DISK, DISK]), [0, 0])
    image = reconstruct_nifti()
    np.testing.assert_allclose(image.get_fdata()[8, 8], [2, 1], rtol=0.02)
    assert image.header.get_zooms() == (2, 2, 3)


def test_unevenly_spaced_slices_are_rejected_only_for_nifti():
    write_slices(np.stack([DISK] * 3), [0, 3, 9])
    with pytest.raises(ValueError, match="equally spaced"):
        reconstruct_nifti()
    restore_file("a.mrd", "a.npy", "mri", sigma=0)
    assert np.load("a.npy").shape == (3, 16, 16)


def test_interpolated_volume_has_its_true_extent_and_position():
    offsets = np.indices((4, 16, 16)) - np.reshape([1, 10, 7], (3, 1, 1, 1))
    kspace = compute_centered_fft(np.exp(-(offsets**2).sum(0) / 1.5), (0, 1, 2))[None]
    readouts = []
    for partition in range(16):
        readouts += build_readouts(
            kspace[..., partition], range(16), pose=(CENTER, *DIRECTIONS), kspace_encode_step_2=partition
        )
    write_ismrmrd("a.mrd", readouts, build_header((4, 16, 16), (8, 32, 16), (12, 32, 32), (12, 32, 32)))
    image = reconstruct_nifti()
    np.testing.assert_allclose(np.multiply(image.shape, image.header.get_zooms()), (32, 32, 12), rtol=1e-5)
    np.testing.assert_allclose(locate_centroid(image), CENTER + [-3, 4, -2] @ DIRECTIONS, atol=0.1)


def measure_disk_diameter(image):
    values = image.get_fdata()
    plateau = np.median(values[values > values.max() / 2])
    return 2 * np.sqrt((values > plateau / 2).sum() * np.prod(image.header.get_zooms()[:2]) / np.pi)


@pytest.mark.parametrize(
    ("unit", "readout_length", "recon_length"), [(1 / 16, 16, 32), (1, 16, 32), (1, 32, 16), (2, 32, 16)]
)
def test_radial_scan_has_its_true_size(unit, readout_length, recon_length):
    kspace = compute_nonuniform_dft(DISK[None], DISK_SPOKES)
    readouts = [
        build_readout(kspace[:, spoke], trajectory=np.float32(unit * positions))
        for spoke, positions in enumerate(DISK_SPOKES)
    ]
    encoded_field_of_view = (2 * readout_length, 32, 3)
    recon_matrix = (recon_length, recon_length, 1)
    header = build_header((readout_length, 26, 1), recon_matrix, encoded_field_of_view, FIELD_OF_VIEW, "radial")
    write_ismrmrd("a.mrd", readouts, header)
    image = reconstruct_nifti()
    assert image.shape == recon_matrix
    assert measure_disk_diameter(image) == pytest.approx(19, abs=1)


def test_interpolated_fastmri_scan_has_its_true_size():
    with h5py.File("a.h5", "w") as file:
        header = build_header((16, 16, 1), (32, 32, 1), FIELD_OF_VIEW, FIELD_OF_VIEW)
        file.update(kspace=compute_centered_fft(DISK, (0, 1))[None], ismrmrd_header=header)
    image = reconstruct_nifti("a.h5")
    assert image.shape == (32, 32, 1)
    assert measure_disk_diameter(image) == pytest.approx(19, abs=1)
