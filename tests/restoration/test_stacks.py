"""Restoring stacks: their axes, calibration and headers are preserved, and interrupted runs resume."""

import uuid
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from astropy.io import fits
from scipy import ndimage

from pnp_wne import io, operators, simulation
from pnp_wne.execution import _tiles
from pnp_wne.restoration._stack_job import StackJob
from pnp_wne.training._sources import read_burst_scenes
from tests.cli.helpers import run_command
from tests.helpers import compute_psnr

BLACK_LEVEL = 100.0
SPECIMEN = ndimage.gaussian_filter(simulation.generate_specimen((6, 24, 32), 1, np.random.default_rng(5)), 1)
SPECIMEN /= SPECIMEN.max()
# (T, Z, C, Y, X), with another image and another brightness in each channel.
MEAN_COUNTS = np.stack([np.stack([3000 * SPECIMEN, 500 * SPECIMEN[:, ::-1]], axis=1)] * 2)
HYPERSTACK = (BLACK_LEVEL + np.random.default_rng(0).poisson(MEAN_COUNTS)).astype(np.uint16)
CHANNEL_NAMES = ["DAPI <&>", "Ω-actin"]


def is_denoised(values):
    input_psnr = compute_psnr(HYPERSTACK - BLACK_LEVEL, MEAN_COUNTS)
    return compute_psnr(values - BLACK_LEVEL, MEAN_COUNTS) > input_psnr + 2


def write_imagej(path, values=HYPERSTACK, axes="TZCYX", extra_metadata=None, **options):
    metadata = {"axes": axes, "spacing": 0.3, "unit": "um", "finterval": 2.5} | (extra_metadata or {})
    tifffile.imwrite(path, values, imagej=True, resolution=(1 / 0.108, 1 / 0.108), metadata=metadata, **options)


@pytest.mark.parametrize("truncate", [False, True])
def test_imagej_hyperstack_preserves_axes_and_metadata(truncate, capsys):
    lookup_tables = [np.outer(color, np.arange(256)).astype(np.uint8) for color in ([0, 1, 0], [1, 0, 0])]
    metadata = {"LUTs": lookup_tables, "Labels": ["DAPI", "actin"] * 12, "mode": "composite"}
    write_imagej("a.tif", extra_metadata=metadata, truncate=truncate, byteorder=">")
    assert run_command("denoise a.tif -o b.tif --report") == 0
    expected_summary = "2 x 24 x 32, 0.3 x 0.108 x 0.108 um, Z solved together, T solved together, channel 1: noise"
    assert expected_summary in capsys.readouterr().out
    with tifffile.TiffFile("a.tif") as input_file, tifffile.TiffFile("b.tif") as output_file:
        assert output_file.series[0].axes == "TZCYX"
        assert is_denoised(output_file.asarray())
        np.testing.assert_equal(output_file.imagej_metadata, input_file.imagej_metadata)
        assert output_file.pages[0].get_resolution() == pytest.approx(input_file.pages[0].get_resolution())
    assert sorted(path.name for path in Path().iterdir()) == ["a.tif", "b.report.png", "b.tif"]


@pytest.mark.parametrize(
    ("command", "factor"),
    [
        ("denoise", 1),
        ("denoise --planes --dtype float32", 1),
        ("upscale --max-iter 2", 2),
        ("deblur --psf confocal --na 1.2 --max-iter 1", 1),
    ],
)
def test_ome_stack_preserves_axes_voxel_size_and_channel_names(command, factor):
    metadata = {
        "axes": "TZCYX",
        "Channel": {"Name": CHANNEL_NAMES, "EmissionWavelength": [461, 520]},
        "PhysicalSizeX": 108,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeY": 0.108,
        "PhysicalSizeZ": 0.3,
    }
    tifffile.imwrite("a.ome.tif", HYPERSTACK, ome=True, photometric="minisblack", metadata=metadata)
    assert run_command(f"{command} a.ome.tif -o b.tif") == 0
    with tifffile.TiffFile("b.tif") as file:
        pixels_element = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert file.series[0].axes == "TZCYX"
        result = file.asarray()
    assert result.shape == (2, 6, 2, 24 * factor, 32 * factor)
    if command.startswith("denoise"):
        assert is_denoised(result)
    assert [pixels_element[f"PhysicalSize{axis}"] for axis in "XYZ"] == [108 / factor, 0.108 / factor, 0.3]
    assert [channel["Name"] for channel in pixels_element["Channel"]] == CHANNEL_NAMES


def write_multifile_ome(directory):
    """Write each time point of the hyperstack to its own file."""
    uuids = {f"t{time}.ome.tif": f"urn:uuid:{uuid.UUID(int=time)}" for time in range(2)}
    tiff_data = "".join(
        f'<TiffData FirstT="{time}" PlaneCount="12"><UUID FileName="{name}">{file_uuid}</UUID></TiffData>'
        for time, (name, file_uuid) in enumerate(uuids.items())
    )
    layout = 'ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" SizeX="32" SizeY="24" SizeC="2" SizeZ="6" SizeT="2"'
    directory.mkdir()
    for values, (name, file_uuid) in zip(HYPERSTACK, uuids.items(), strict=True):
        root = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{file_uuid}">'
        xml = f'<?xml version="1.0"?>{root}<Image ID="Image:0"><Pixels {layout}>{tiff_data}</Pixels></Image></OME>'
        tifffile.imwrite(directory / name, values, description=xml, metadata=None, photometric="minisblack")


def test_multifile_ome_is_restored_as_one_image(capsys):
    write_multifile_ome(Path("in"))
    assert run_command("denoise in -o out") == 0
    assert [path.name for path in Path("out").glob("t*")] == ["t0.ome.tif"]
    assert is_denoised(tifffile.imread("out/t0.ome.tif"))
    assert run_command("denoise in/t0.ome.tif -o in/t1.ome.tif") == 1
    Path("in/t1.ome.tif").unlink()
    assert run_command("denoise in/t0.ome.tif -o a.tif") == 1
    assert "page 13 of in/t0.ome.tif: it is missing" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["npy", "h5", "tif"])
def test_array_preserves_axis_order(suffix):
    np.save("a.npy", HYPERSTACK.transpose(0, 3, 4, 1, 2))
    assert run_command("denoise a.npy -o b.npy") == 1
    assert run_command(f"denoise a.npy --axes TYXZC -o b.{suffix}") == 0
    with io.open_stacks(Path(f"b.{suffix}"), axes=None if suffix == "tif" else "TYXZC") as (stack,):
        assert is_denoised(np.reshape([page.pixels for page in stack], HYPERSTACK.shape))


def test_unnamed_axis_is_depth_only_for_3d_psf(capsys):
    rng = np.random.default_rng(0)
    truth = simulation.generate_specimen((12, 32, 32), 2, np.random.default_rng(1))
    blurred = rng.poisson(500 * ndimage.convolve(truth, operators.psf(sigma=(1, 1.3, 1.3)))).astype(np.uint16)
    tifffile.imwrite("a.tif", blurred, metadata=None)
    # The bead is sampled twice as finely along Z as the specimen, and is off center.
    bead = operators.psf(sigma=(2, 1.3, 1.3))
    bead = np.pad(2000 * bead / bead.max(), ((5, 1), (2, 8), (5, 5)))
    bead_counts = rng.poisson(bead + 100).astype(np.uint16)
    metadata = {"axes": "ZYX", "spacing": 0.1, "unit": "micron"}
    tifffile.imwrite("bead.tif", bead_counts, imagej=True, resolution=(10, 10), metadata=metadata)

    assert run_command("denoise a.tif -o b.tif") == 0
    assert "12 separate pages" in capsys.readouterr().out
    assert run_command("deblur a.tif --kernel bead.tif --spacing 0.2 0.1 0.1 -o b.npy") == 0
    assert "solved together" in capsys.readouterr().out
    assert compute_psnr(np.load("b.npy") / 500, truth) > compute_psnr(blurred / 500, truth) + 3
    assert run_command("deblur a.tif --psf widefield --na 1.2 --wavelength 500 -o c.tif") == 1
    assert "--spacing" in capsys.readouterr().err


def test_interrupted_volume_resumes_from_finished_tiles(monkeypatch, capsys):
    monkeypatch.setattr(_tiles, "MAX_VOXELS_PER_TILE", 40_000)
    write_imagej("a.tif", np.tile(HYPERSTACK[0, :4, 0], (1, 2, 8)), "ZYX")
    assert run_command("denoise a.tif -o expected.tif") == 0
    assert "in 2 tiles" in capsys.readouterr().out

    solve_subproblem = StackJob.solve_subproblem
    tile_indices = []

    def interrupt_second_call(job, group_index, tile_index, *arguments, **keywords):
        tile_indices.append(tile_index)
        if len(tile_indices) == 2:
            raise KeyboardInterrupt
        solve_subproblem(job, group_index, tile_index, *arguments, **keywords)

    monkeypatch.setattr(StackJob, "solve_subproblem", interrupt_second_call)
    assert run_command("denoise a.tif -o b.tif") == 130
    assert run_command("denoise a.tif -o b.tif") == 0
    assert tile_indices == [0, 1, 1]
    np.testing.assert_array_equal(tifffile.imread("b.tif"), tifffile.imread("expected.tif"))
    assert not list(Path().glob(".*"))


def test_fits_preserves_headers_and_tables_and_rescales_coordinates():
    volume = HYPERSTACK[0, :, 0]
    truth = BLACK_LEVEL + MEAN_COUNTS[0, :, 0]
    header = fits.Header({"CRPIX1": 10.5, "CDELT1": -2e-4, "BUNIT": "MJy/sr", "HISTORY": "flat-fielded"})
    table = fits.BinTableHDU.from_columns([fits.Column("flux", "E", array=np.arange(3.0))])
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(volume, header, "SCI"), table]).writeto("a.fits", checksum=True)
    assert run_command("denoise a.fits -o b.fits") == 0
    with fits.open("b.fits") as hdus:
        assert all(str(hdus["SCI"].header[keyword]) == str(header[keyword]) for keyword in header)
        assert compute_psnr(hdus["SCI"].data.astype(float), truth) > compute_psnr(volume.astype(float), truth)
        assert list(hdus[2].data["flux"]) == [0, 1, 2]
    assert run_command("upscale a.fits -o c.fits") == 0
    assert fits.getval("c.fits", "CRPIX1", "SCI") == 20.5
    assert fits.getval("c.fits", "CDELT1", "SCI") == -1e-4


def test_inpaint_fills_missing_plane_better_than_interpolation():
    mask = np.ones(SPECIMEN.shape, bool)
    mask[3] = False
    write_imagej("a.tif", (3000 * SPECIMEN * mask).astype(np.uint16), "ZYX")
    np.save("mask.npy", mask)
    assert run_command("inpaint a.tif --mask mask.npy -o b.tif") == 0
    interpolation_psnr = compute_psnr((SPECIMEN[2] + SPECIMEN[4]) / 2, SPECIMEN[3])
    assert compute_psnr(tifffile.imread("b.tif")[3] / 3000, SPECIMEN[3]) > interpolation_psnr


def test_training_bursts_are_grouped_along_time_and_not_channels():
    write_imagej("a.tif", HYPERSTACK[:, 0], "TCYX")
    bursts = [list(exposures) for _, exposures in read_burst_scenes(Path("a.tif"), None)]
    np.testing.assert_array_equal(bursts, HYPERSTACK[:, 0].swapaxes(0, 1))


def test_hdf5_has_axes_and_metrics_for_each_page_of_a_volume():
    write_imagej("a.tif")
    assert run_command("denoise a.tif -o b.h5") == 0
    with h5py.File("b.h5") as file:
        assert file["x"].attrs["axes"] == "TZCYX"
        assert file["x"].shape == HYPERSTACK.shape
        sigma = file["sigma"][()].reshape(2, 6, 2)
    assert (sigma[..., 1] < sigma[..., 0]).all()
