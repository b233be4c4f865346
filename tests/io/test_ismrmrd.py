"""Reading ISMRMRD files that the reference library wrote."""

import ismrmrd
import numpy as np
import pytest

from pnp_wne import io
from tests.io.synthetic_scans import FULL_KSPACE, build_header, build_readout, build_readouts, write_ismrmrd

KSPACE = FULL_KSPACE[:2, 40:56, 36:60].astype(np.complex64)
EVEN_LINES = range(0, 24, 2)
ODD_LINES = range(1, 24, 2)
UNDERSAMPLED_KSPACE = KSPACE * (np.arange(24) % 2 == 0)


@pytest.fixture
def round_trip(tmp_path):
    def write_and_read(readouts, header=None):
        (tmp_path / "a.mrd").unlink(missing_ok=True)
        write_ismrmrd(tmp_path / "a.mrd", readouts, header or build_header())
        return list(io.read_kspace(tmp_path / "a.mrd"))

    return write_and_read


def test_noise_scans_are_skipped_and_repeated_lines_are_averaged(tmp_path):
    expected = np.stack([UNDERSAMPLED_KSPACE, 2 * UNDERSAMPLED_KSPACE]) / abs(KSPACE).max()
    readouts = [build_readout(KSPACE[..., 0] + 9, flag=ismrmrd.ACQ_IS_NOISE_MEASUREMENT)]
    for slice_index, average in np.ndindex(2, 2):
        offset = (-1) ** average
        readouts += build_readouts(expected[slice_index] + offset, EVEN_LINES, slice=slice_index, average=average)
    write_ismrmrd(tmp_path / "a.h5", readouts, build_header())
    np.testing.assert_allclose([entry.kspace for entry in io.read_kspace(tmp_path / "a.h5")], expected, atol=1e-6)


@pytest.mark.parametrize("first_line", [0, 8])
@pytest.mark.parametrize("parallel_imaging", ["", "<calibrationMode>separate</calibrationMode>"])
def test_separate_reference_scan_calibrates_every_repetition(round_trip, first_line, parallel_imaging):
    readouts = build_readouts(3j * KSPACE, range(8, 18), first_line, flag=ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
    readouts += build_readouts(KSPACE, EVEN_LINES)
    readouts += build_readouts(KSPACE, EVEN_LINES, repetition=1)
    slices = round_trip(readouts, build_header(parallel_imaging=parallel_imaging))
    np.testing.assert_array_equal([entry.kspace for entry in slices], [UNDERSAMPLED_KSPACE] * 2)
    np.testing.assert_array_equal([entry.calibration for entry in slices], [3j * KSPACE[..., 8:18]] * 2)


def test_embedded_reference_lines_join_the_image_and_interleaved_frames_calibrate_together(round_trip):
    readouts = build_readouts(KSPACE, range(9, 17, 2), flag=ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
    readouts += build_readouts(KSPACE, EVEN_LINES)
    readouts += build_readouts(KSPACE, EVEN_LINES, slice=1)
    readouts += build_readouts(KSPACE, ODD_LINES, slice=1, repetition=1)
    embedded, even_frame, odd_frame = round_trip(readouts)
    assert embedded.calibration is None
    assert embedded.kspace.any((0, 1)).sum() == 16
    np.testing.assert_array_equal([even_frame.calibration, odd_frame.calibration], [KSPACE] * 2)


def test_flags_and_counters_sort_readouts_into_images(round_trip):
    readouts = [build_readout(KSPACE[..., 0] + 9, flag=flag) for flag in (19, 23, 24, 26, 27, 28, 29, 30, 31)]
    readouts += build_readouts(KSPACE, EVEN_LINES)
    readouts += build_readouts(KSPACE[:, ::-1], EVEN_LINES, flag=ismrmrd.ACQ_IS_REVERSE, contrast=1)
    readouts += build_readouts(2 * KSPACE, EVEN_LINES, user_counter=1)
    readouts += build_readouts(3 * KSPACE, EVEN_LINES, encoding_space=1)
    slices = round_trip(readouts, build_header(encoding_count=2))
    expected = [factor * UNDERSAMPLED_KSPACE for factor in (1, 1, 2, 3)]
    np.testing.assert_array_equal([entry.kspace for entry in slices], expected)
    np.testing.assert_array_equal(slices[0].noise, KSPACE[..., 0] + 9)


def test_asymmetric_echo_is_aligned_by_its_center_sample(round_trip):
    (kspace_slice,) = round_trip(build_readouts(KSPACE[:, 5:], EVEN_LINES, center_sample=3))
    np.testing.assert_array_equal(kspace_slice.kspace, UNDERSAMPLED_KSPACE * (np.arange(16) >= 5)[:, None])


@pytest.mark.parametrize(
    ("readouts", "header", "message"),
    [
        (
            build_readouts(KSPACE, EVEN_LINES),
            build_header(parallel_imaging="<multiband><multiband_factor>2</multiband_factor></multiband>"),
            "multiband",
        ),
        (
            build_readouts(KSPACE, EVEN_LINES) + build_readouts(KSPACE, [1], flag=ismrmrd.ACQ_IS_REVERSE),
            build_header(trajectory="epi"),
            "EPI",
        ),
        (build_readouts(KSPACE, EVEN_LINES, flag=53), build_header(), "compressed"),
        (build_readouts(KSPACE, EVEN_LINES), build_header(trajectory="radial"), "radial"),
        ([], build_header(trajectory="radial"), "radial"),
    ],
    ids=["multiband", "epi", "compression", "no-trajectory", "no-readouts"],
)
def test_unsupported_scan_is_rejected_with_its_kind(round_trip, readouts, header, message):
    with pytest.raises(ValueError, match=message):
        round_trip(readouts, header)


def test_display_grid_has_the_pixel_size_of_the_recon_space(round_trip):
    def generate_plane_wave(shape, periods):
        rows = (np.arange(shape[0]) - shape[0] // 2) / periods[0]
        columns = (np.arange(shape[1]) - shape[1] // 2) / periods[1]
        return np.exp(2j * np.pi * np.add.outer(rows, columns))

    header = build_header(
        encoded_matrix=(16, 24, 1),
        recon_matrix=(16, 48, 1),
        encoded_field_of_view=(460, 690, 5),
        recon_field_of_view=(230, 690, 5),
    )
    (kspace_slice,) = round_trip(build_readouts(KSPACE, EVEN_LINES), header)
    displayed = kspace_slice.to_display_grid(generate_plane_wave((16, 24), periods=(16, 24)))
    np.testing.assert_allclose(displayed, generate_plane_wave((16, 48), periods=(32, 48)), atol=1e-9)


def test_cardiac_phases_and_repetitions_are_the_frames_of_each_slice(round_trip):
    readouts = []
    for repetition, phase, slice_index in np.ndindex(2, 2, 2):
        readouts += build_readouts(KSPACE, [12], repetition=repetition, phase=phase, slice=slice_index)
    readouts += build_readouts(KSPACE, [12], contrast=1)
    indices = [(entry.slice_index, entry.frame_index, entry.volume_index) for entry in round_trip(readouts)]
    series = list(enumerate([0, 2, 3, 4]))
    assert indices == [*((0, *frame) for frame in series), *((1, *frame) for frame in series), (0, 0, 1)]


def build_spokes(third_column):
    angles = np.pi * np.arange(4)[:, None] / 4
    radii = np.arange(-8, 8) / 16
    positions = np.stack(np.broadcast_arrays(radii * np.cos(angles), radii * np.sin(angles), third_column(radii)), -1)
    return [build_readout(KSPACE[..., 0], trajectory=np.float32(spoke)) for spoke in positions]


def test_third_trajectory_column_is_rejected_as_kz_and_ignored_as_density_weights(round_trip):
    header = build_header((16, 16, 1), trajectory="radial")
    with pytest.raises(ValueError, match="3-D trajectory"):
        round_trip(build_spokes(lambda radii: radii / 2), header)
    (kspace_slice,) = round_trip(build_spokes(abs), header)
    assert kspace_slice.trajectory.shape == (64, 2)
