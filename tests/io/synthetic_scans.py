"""A simulated 8-coil MRI scan, and writers for ISMRMRD files."""

import ismrmrd
import numpy as np
from scipy import ndimage

from pnp_wne import simulation
from tests.helpers import load_photo

IMAGE_SHAPE = (96, 96)


def generate_complex_noise(*shape):
    return np.random.default_rng(1).standard_normal((*shape, 2)) @ [1, 1j]


def compute_centered_fft(values, axes, norm="ortho"):
    return np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(values, axes), axes=axes, norm=norm), axes)


def simulate_head():
    """Return an image with an elliptical support, and its complex image in each coil."""
    rng = np.random.default_rng(0)
    rows, columns = np.indices(IMAGE_SHAPE) - 48
    support = ndimage.gaussian_filter((np.hypot(rows / 44, columns / 41) < 1).astype(float), 0.7)
    image = support * (0.15 + 0.8 * load_photo(96)[0, 0].numpy())
    coil_maps = simulation.generate_coil_maps(8, IMAGE_SHAPE, rng)
    phase = np.exp(0.5j * simulation.generate_smooth_field(IMAGE_SHAPE, 1, rng))
    return image, coil_maps * image * phase


IMAGE, COIL_IMAGES = simulate_head()
FULL_KSPACE = compute_centered_fft(COIL_IMAGES, (1, 2)) + 0.004 * generate_complex_noise(8, *IMAGE_SHAPE)


def build_header(
    encoded_matrix=(16, 24, 1),
    recon_matrix=None,
    encoded_field_of_view=None,
    recon_field_of_view=None,
    trajectory="cartesian",
    parallel_imaging="",
    encoding_count=1,
):
    """Return an ISMRMRD header that includes a vendor's field, which the schema does not allow."""

    def format_triple(values):
        return "".join(f"<{axis}>{value}</{axis}>" for axis, value in zip("xyz", values, strict=True))

    def format_space(matrix, field_of_view):
        return (
            f"<matrixSize>{format_triple(matrix)}</matrixSize>"
            f"<fieldOfView_mm>{format_triple(field_of_view or matrix)}</fieldOfView_mm>"
        )

    encoding = (
        f"<encoding><encodedSpace>{format_space(encoded_matrix, encoded_field_of_view)}</encodedSpace>"
        f"<reconSpace>{format_space(recon_matrix or encoded_matrix, recon_field_of_view)}</reconSpace>"
        f"<encodingLimits/><trajectory>{trajectory}</trajectory><parallelImaging>{parallel_imaging}</parallelImaging>"
        "<vendorField>1</vendorField></encoding>"
    )
    return f'<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD">{encoding_count * encoding}</ismrmrdHeader>'.encode()


def build_readout(
    samples,
    line=0,
    flag=None,
    trajectory=None,
    encoding_space=0,
    user_counter=0,
    center_sample=0,
    pose=None,
    **counters,
):
    readout = ismrmrd.Acquisition.from_array(np.ascontiguousarray(samples, np.complex64), trajectory)
    readout.idx.kspace_encode_step_1 = line
    readout.idx.user[3] = user_counter
    readout.encoding_space_ref = encoding_space
    readout.center_sample = center_sample
    if pose is not None:
        readout.position[:], readout.read_dir[:], readout.phase_dir[:], readout.slice_dir[:] = pose
    for name, value in counters.items():
        setattr(readout.idx, name, value)
    if flag:
        readout.set_flag(flag)
    return readout


def build_readouts(kspace, lines, first_line=0, **options):
    """Return a readout for each of `lines` of (coils, readout, phase) k-space, numbered from `first_line`."""
    return [build_readout(kspace[..., line], line - first_line, **options) for line in lines]


def write_ismrmrd(path, readouts, header):
    with ismrmrd.Dataset(str(path)) as file:
        file.write_xml_header(header)
        for readout in readouts:
            file.append_acquisition(readout)
