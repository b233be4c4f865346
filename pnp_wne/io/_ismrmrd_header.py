"""Parse the XML header of an ISMRMRD file. The schema is not enforced, because scanners add their own fields."""

from dataclasses import replace
from typing import NamedTuple
from xml.etree import ElementTree

import h5py
import numpy as np

from ._kspace_slice import KSpaceSlice

# An image is not resampled if that would change its pixel size by less than this fraction.
_PIXEL_SIZE_TOLERANCE = 0.03


class Encoding(NamedTuple):
    """One encoding space. Each triple is ordered (readout, phase 1, phase 2), and lengths are in millimeters.

    Attributes:
        encoded_matrix: The size of the acquired k-space grid.
        encoded_field_of_view: The extent that the grid encodes, oversampling included.
        recon_matrix: The size of the image that the scanner displays.
        recon_field_of_view: The extent of that image.
        center_lines: The index of the k-space center along each of the two phase encodings, if it is specified.
        trajectory: The kind of trajectory, such as "cartesian", "epi" or "radial".
        calibration_mode: How reference lines were acquired, such as "embedded" or "separate"; empty if unspecified.
        is_multiband: Whether several slices were excited simultaneously.
    """

    encoded_matrix: tuple[int, ...]
    encoded_field_of_view: tuple[float, ...]
    recon_matrix: tuple[int, ...]
    recon_field_of_view: tuple[float, ...]
    center_lines: tuple[int | None, ...]
    trajectory: str
    calibration_mode: str
    is_multiband: bool

    @property
    def is_volume(self) -> bool:
        """Whether the scan has a second phase encoding."""
        return self.encoded_matrix[2] > 1

    @property
    def voxel_size(self) -> tuple[float, ...]:
        """The voxel size of the displayed image."""
        return tuple(length / count for length, count in zip(self.recon_field_of_view, self.recon_matrix, strict=True))

    @property
    def resampled_matrix(self) -> tuple[int, ...]:
        """The size at which the encoded field of view has the voxel size of the displayed image."""
        matrix = []
        for count, extent, step in zip(self.encoded_matrix, self.encoded_field_of_view, self.voxel_size, strict=True):
            resampled_count = extent / step if extent > 0 and step > 0 else count
            is_negligible = abs(resampled_count / count - 1) < _PIXEL_SIZE_TOLERANCE
            matrix.append(count if is_negligible else round(resampled_count))
        return tuple(matrix)

    @property
    def field_of_view(self) -> tuple[float, ...]:
        """The encoded extent. Where the header omits it, the encoded matrix has the displayed voxel size."""
        triples = zip(self.encoded_field_of_view, self.encoded_matrix, self.voxel_size, strict=True)
        return tuple(extent or count * step for extent, count, step in triples)

    def set_slice_geometry(self, kspace_slice: KSpaceSlice) -> KSpaceSlice:
        """Return a slice of a Cartesian 2-D scan with its display grid. Its k-space may omit the matrix's zeros."""
        encoding = self._replace(encoded_matrix=(*kspace_slice.kspace.shape[1:], 1))
        return replace(
            kspace_slice,
            display_shape=self.recon_matrix[:2],
            resampled_shape=encoding.resampled_matrix[:2],
            field_of_view=encoding.field_of_view[:2],
            thickness=self.voxel_size[2],
        )


def _parse_encoding(element: ElementTree.Element) -> Encoding:
    """Convert one `encoding` element, with defaults for missing fields."""

    def get_text(path: str, default: str = "") -> str:
        wildcard_path = "/".join(f"{{*}}{name}" for name in path.split("/"))
        return (element.findtext(wildcard_path) or default).strip()

    def get_matrix(space: str) -> tuple[int, ...]:
        return tuple(max(1, int(get_text(f"{space}/matrixSize/{axis}", "1"))) for axis in "xyz")

    def get_field_of_view(space: str) -> tuple[float, ...]:
        return tuple(float(get_text(f"{space}/fieldOfView_mm/{axis}", "0")) for axis in "xyz")

    def get_center_line(step: int) -> int | None:
        return int(get_text(f"encodingLimits/kspace_encoding_step_{step}/center", "0")) or None

    return Encoding(
        encoded_matrix=get_matrix("encodedSpace"),
        encoded_field_of_view=get_field_of_view("encodedSpace"),
        recon_matrix=get_matrix("reconSpace"),
        recon_field_of_view=get_field_of_view("reconSpace"),
        center_lines=(get_center_line(1), get_center_line(2)),
        trajectory=get_text("trajectory", "cartesian"),
        calibration_mode=get_text("parallelImaging/calibrationMode"),
        is_multiband=int(get_text("parallelImaging/multiband/multiband_factor", "1")) > 1,
    )


def read_encodings(header: h5py.Dataset) -> list[Encoding]:
    """Return the encoding spaces of the XML `header`.

    Raises:
        ValueError: The header has no encoding.
    """
    xml = np.ravel(header[()])[0].rstrip(b"\0")
    encodings = [_parse_encoding(element) for element in ElementTree.fromstring(xml).findall("{*}encoding")]
    if not encodings:
        raise ValueError("the ISMRMRD header describes no encoding.")
    return encodings
