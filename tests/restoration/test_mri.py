"""Reconstructing files of k-space."""

from pathlib import Path

import ismrmrd
import nibabel
import numpy as np
import pytest

from pnp_wne import operators, simulation, solve
from tests.cli.helpers import CLEAN_GRAY, run_command
from tests.helpers import compute_psnr, simulate_kspace
from tests.io.synthetic_scans import (
    COIL_IMAGES,
    FULL_KSPACE,
    IMAGE,
    IMAGE_SHAPE,
    build_header,
    build_readout,
    build_readouts,
    compute_centered_fft,
    generate_complex_noise,
    write_ismrmrd,
)
from tests.io.test_kspace_reader import write_bart


def compute_nonuniform_dft(images, trajectory):
    """Evaluate the centered orthonormal DFT of (coils, H, W) at (..., 2) positions in cycles per field of view."""
    positions = trajectory.reshape(-1, 2)
    row_phases, column_phases = (
        np.exp(-2j * np.pi * np.outer(positions[:, axis], np.arange(length) - length // 2) / length)
        for axis, length in enumerate(images.shape[1:])
    )
    samples = ((row_phases @ images) * column_phases).sum(-1) / np.sqrt(images[0].size)
    return samples.reshape(len(images), *trajectory.shape[:-1])


def test_each_slice_matches_solve():
    kspace = np.stack([simulate_kspace(image, 4, sigma=1) for image in (CLEAN_GRAY, CLEAN_GRAY.T)])
    np.save("scan.npy", kspace)
    assert run_command("mri scan.npy -o images.npy") == 0
    np.testing.assert_array_equal(np.load("images.npy")[1], solve(operators.mri(kspace[1]), kspace[1]).x)


def test_ismrmrd_scan_with_empty_slice_is_written_as_nifti(capsys):
    lines = np.flatnonzero(simulation.build_line_mask(IMAGE_SHAPE, 3, 20)[0])
    readouts = [build_readout(generate_complex_noise(8, 256), flag=ismrmrd.ACQ_IS_NOISE_MEASUREMENT)]
    readouts += build_readouts(FULL_KSPACE, lines)
    readouts += build_readouts(np.zeros_like(FULL_KSPACE), lines, slice=1)
    header = build_header((*IMAGE_SHAPE, 1), encoded_field_of_view=(192, 192, 5), recon_field_of_view=(192, 192, 5))
    write_ismrmrd("a.mrd", readouts, header)
    assert run_command("mri a.mrd -o a.nii.gz --report") == 0
    assert "2 slices, 1 empty, 8 coils, 47% sampled, a noise scan, noise 0.00" in capsys.readouterr().out
    volume = nibabel.load("a.nii.gz")
    assert volume.header.get_zooms() == (2, 2, 5)
    assert not volume.get_fdata()[..., 1].any()
    assert compute_psnr(volume.get_fdata()[..., 0], IMAGE) > 33


@pytest.fixture(scope="module")
def radial_scan():
    trajectory = simulation.build_trajectory(IMAGE_SHAPE, 0.4)
    return compute_nonuniform_dft(COIL_IMAGES, trajectory), trajectory


@pytest.mark.parametrize("arguments", ["a.mrd", "k.cfl --trajectory t.cfl", "k.npy --trajectory t.npy --size 96 96"])
def test_radial_scan_is_reconstructed_from_each_format(arguments, radial_scan):
    kspace, trajectory = radial_scan
    readouts = [
        build_readout(kspace[:, spoke], spoke, trajectory=np.float32(positions / 96))
        for spoke, positions in enumerate(trajectory)
    ]
    write_ismrmrd("a.mrd", readouts, build_header((192, 38, 1), (*IMAGE_SHAPE, 1), trajectory="radial"))
    write_bart(Path("k.cfl"), kspace.T[None])
    write_bart(Path("t.cfl"), np.pad(trajectory.T, ((0, 1), (0, 0), (0, 0))))
    np.save("k.npy", kspace)
    np.save("t.npy", trajectory)
    assert run_command(f"mri {arguments} -o x.npy") == 0
    assert compute_psnr(abs(np.load("x.npy")), IMAGE) > 31


DISK = 1.0 * (np.hypot(*(np.indices((16, 16)) - 8)) < 5)
DISK_SPOKES = simulation.build_trajectory((16, 16), 1.6)


@pytest.mark.parametrize("has_frame_trajectories", [False, True])
def test_bart_radial_frames_give_one_image_each(has_frame_trajectories):
    images = np.stack([np.roll(DISK, 2, 0), 0.5 * np.roll(DISK, -2, 1)])
    trajectories = np.stack([DISK_SPOKES, DISK_SPOKES[::-1] if has_frame_trajectories else DISK_SPOKES])
    kspace = np.concatenate(list(map(compute_nonuniform_dft, images[:, None], trajectories)))
    write_bart(Path("k.cfl"), kspace.T.reshape(1, 32, -1, *[1] * 7, 2))
    positions = np.pad(trajectories[: 1 + has_frame_trajectories].T, ((0, 1), (0, 0), (0, 0), (0, 0)))
    write_bart(Path("t.cfl"), positions.reshape(*positions.shape[:3], *[1] * 7, -1))
    assert run_command("mri k.cfl --trajectory t.cfl --sigma 0.01 -o x.npy --report") == 0
    assert compute_psnr(abs(np.load("x.npy")), images) > 22


def test_frames_of_a_file_are_solved_like_those_of_an_array(capsys):
    masks = np.stack([simulation.build_line_mask((16, 16), 2, 4, offset) for offset in (0, 1, 0)])
    kspace = masks * (compute_centered_fft(DISK, (0, 1)) + 0.01 * generate_complex_noise(3, 16, 16))
    np.save("k.npy", kspace)
    assert run_command("mri k.npy --axes thw -o x.npy") == 0
    assert "1 slice, 3 frames solved together" in capsys.readouterr().out
    np.testing.assert_array_equal(np.load("x.npy"), solve(operators.mri(kspace, axes="TYX"), kspace).x)
