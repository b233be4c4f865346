"""Compressed FITS, NIfTI, sparse MATLAB, BART patterns, and text matrices."""

from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from astropy.io import fits

from pnp_wne import io, restore_file
from tests.cli.helpers import NOISY_GRAY
from tests.io.synthetic_scans import generate_complex_noise
from tests.io.test_kspace_reader import write_bart

IMAGE = NOISY_GRAY[:16, :20].astype(np.float32)
KERNEL = np.array([[0, 0.25, 0], [0.5, 1, 0.125]])


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_compressed_fits_gives_the_same_result_and_keeps_its_compression():
    Path("in").mkdir()
    flags = (IMAGE.max() == IMAGE).astype(np.uint16)
    for name in ("a.fits", "b.fits.gz"):
        fits.HDUList([fits.PrimaryHDU(IMAGE), fits.ImageHDU(flags, name="DQ")]).writeto(f"in/{name}")
    image_hdu = fits.CompImageHDU(IMAGE, compression_type="GZIP_1", quantize_level=0)
    fits.HDUList([fits.PrimaryHDU(), image_hdu, fits.CompImageHDU(flags, name="DQ")]).writeto("in/c.fits.fz")
    assert len(restore_file("in", "out", "denoise").written) == 3
    restore_file("in/a.fits", "out/d.fits.fz", "denoise")
    for name in ("b.fits.gz", "c.fits.fz", "d.fits.fz"):
        np.testing.assert_array_equal(fits.getdata(f"out/{name}"), fits.getdata("out/a.fits"))
        np.testing.assert_array_equal(fits.getdata(f"out/{name}", "DQ"), flags)
    assert Path("out/b.fits.gz").read_bytes().startswith(b"\x1f\x8b")
    with fits.open("out/c.fits.fz") as hdus:
        assert isinstance(hdus[1], fits.CompImageHDU)


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("stack_shape", [(), (2,), (1, 2), (2, 3), (2, 1, 2)])
def test_nifti_round_trip_keeps_values_and_scanner_positions(image_class, stack_shape):
    values = np.random.default_rng(0).normal(size=(4, 5, *stack_shape))
    affine = np.array([[0, -2, 0, 10], [1.5, 0, 0, 20], [0, 0, 3, 30], [0, 0, 0, 1]])
    image = image_class(values, affine, dtype=np.int16)
    image.set_qform(affine, "scanner")
    image.header.set_xyzt_units("mm", "sec")
    image.to_filename("a.nii.gz")
    with io.open_stacks(Path("a.nii.gz")) as (stack,), Path("b.nii").open("w+b") as file:
        assert stack.spacing[-2:] == (1500, 2000)
        io.write_stacks(file, Path("b.nii"), [stack.refine_grid(io.GridRefinement(3))])
    output = nibabel.load("b.nii")
    assert type(output) is image_class
    np.testing.assert_allclose(output.get_fdata(), values, atol=1e-3, strict=True)
    for transform in (output.get_sform(), output.get_qform()):
        np.testing.assert_allclose(transform @ [7, 10, 1, 1], affine @ [2, 3, 1, 1], atol=1e-4)


def test_nifti_directory_is_restored_under_the_stem_of_each_file():
    Path("in").mkdir()
    nibabel.Nifti1Image(np.dstack([IMAGE] * 2), np.eye(4)).to_filename("in/a.nii.gz")
    (file,) = restore_file("in", "out", "upscale", format="nii").written
    assert file.output_path == Path("out/a.nii")
    assert nibabel.load(file.output_path).shape == (32, 40, 2)


def test_sparse_matlab_matrix_is_read():
    matrix = scipy.sparse.csc_array(KERNEL)
    scipy.io.savemat("old.mat", {"kernel": matrix})
    with h5py.File("new.mat", "w") as file:
        group = file.create_group("kernel")
        group.attrs["MATLAB_sparse"] = np.uint64(2)
        group.update(data=matrix.data, ir=matrix.indices.astype(np.uint64), jc=matrix.indptr.astype(np.uint64))
    for name in ("old.mat", "new.mat"):
        np.testing.assert_array_equal(io.read_kernel(Path(name)).values, [KERNEL])


@pytest.mark.parametrize(
    ("kspace_shape", "pattern_shape"), [((16, 20, 1), (16, 20)), ((16, 20, 1), (1, 20)), ((1, 16, 20), (1, 16, 20))]
)
def test_bart_pattern_masks_the_kspace(kspace_shape, pattern_shape):
    kspace = generate_complex_noise(16, 20)
    pattern = np.broadcast_to(np.arange(20) % 5 != 1, pattern_shape)
    write_bart(Path("pattern.cfl"), pattern.astype(complex))
    write_bart(Path("full.cfl"), kspace.reshape(kspace_shape))
    write_bart(Path("masked.cfl"), (kspace * pattern).reshape(kspace_shape))
    restore_file("full.cfl", "actual.npy", "mri", mask="pattern.cfl", sigma=0.1)
    restore_file("masked.cfl", "expected.npy", "mri", sigma=0.1)
    np.testing.assert_allclose(np.load("actual.npy"), np.load("expected.npy"), atol=1e-4)


@pytest.mark.parametrize(
    "content",
    [
        b"# PSF, 2 x 3\n0 2.5e-1  0\n\n .5 1 0.125\n",
        b"\xef\xbb\xbf0,0.25,0,\r\n0.5,1,0.125,\r\n,,,\r\n",
        b"sep=;\nKernel (\xb5m)\n0;0,25;0\n0,5;1;0,125\n",
        "0\t0,25\t0\r\n0,5\t1\t0,125\r\n".encode("utf-16"),
        b",0,1,2\n0,0,0.25,0\n1,0.5,1,0.125\n",
        b'0,1,2\n"0","0,25","0"\n"0,5","1","0,125"\n',
        b"[0 1/4 0;\n 1/2 1 1/8];",
        b"[[0, 0.25, 0],\n [0.5, 1, 0.125]]",
    ],
    ids=["numpy", "excel", "semicolons", "utf-16", "pandas", "quoted", "matlab", "python"],
)
def test_text_kernel_is_read(content):
    Path("kernel.csv").write_bytes(content)
    np.testing.assert_array_equal(io.read_kernel(Path("kernel.csv")).values, [KERNEL])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 0\n1", "line 2 has 1"),
        ("1,,0\n1,1,0", "line 1 contains ''"),
        ("1,234;0\n0;0", "ambiguous"),
        ("", "no row"),
        ("#DIV/0!,1\n1,0", "line 1 contains"),
    ],
)
def test_invalid_text_is_rejected_with_its_cause(text, message):
    Path("mask.txt").write_text(text)
    with pytest.raises(ValueError, match=f"mask.txt.*{message}"):
        io.read_mask(Path("mask.txt"))
