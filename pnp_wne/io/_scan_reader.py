"""Open a CT scan: an HDF5 file, a directory of TIFF frames, or one stack of projections."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tifffile
from numpy.typing import NDArray

from ._errors import wrap_decoding_errors
from ._scan import ArrayFrames, Frames, Scan
from ._scan_hdf5 import read_hdf5_scan
from ._suffixes import TIFF_SUFFIXES
from ._text import read_text_matrix

SCAN_SUFFIXES = (".h5", ".hdf5", ".hdf", ".nx", ".nxs")

# The words, in the name of a file or its subdirectory, that identify its role.
_DARK_PATTERN = re.compile(r"dark.*|df|di|dc|drk")
_FLAT_PATTERN = re.compile(r"(flat|white|bright)(s|fields?)?|refs?|references?|ff|ob|io|openbeam")
_PROJECTION_PATTERN = re.compile(r"proj.*|tomo|radios?|radiographs?|raw|data")
_ANGLE_FILE_PATTERN = re.compile(r"(.*(angle|theta).*\.(txt|csv|npy)|.*\.(raw)?tlt)", re.IGNORECASE)


def _build_natural_key(path: Path) -> list[int | str]:
    """Return a sort key under which `p2.tif` precedes `p10.tif`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.as_posix().lower())]


def _list_visible_files(directory: Path) -> list[Path]:
    """List the files in `directory` and its subdirectories, one level deep, in natural order."""
    paths = [*directory.glob("[!.]*"), *directory.glob("[!.]*/[!.]*")]
    return sorted((path for path in paths if path.is_file()), key=_build_natural_key)


def _is_tiff_name(path: Path) -> bool:
    """Test whether `path` has the suffix of a TIFF file."""
    return path.suffix.lower() in TIFF_SUFFIXES


def is_scan_directory(path: Path) -> bool:
    """Test whether `path` is a directory that holds the frames of one scan, and not scans in HDF5 files."""
    if not path.is_dir():
        return False
    tiff_count = sum(map(_is_tiff_name, _list_visible_files(path)))
    scan_count = sum(child.suffix.lower() in SCAN_SUFFIXES for child in path.iterdir())
    # A directory of scans may also hold their reconstructions, each with its standard deviation.
    return tiff_count > 2 * scan_count


def _group_frame_files(directory: Path) -> dict[str, list[Path]]:
    """Assign the TIFF files of a scan's directory to the roles "projections", "flats" and "darks"."""
    series: dict[tuple[str, ...], list[Path]] = {}
    for path in filter(_is_tiff_name, _list_visible_files(directory)):
        words = tuple(re.findall(r"[a-z]+", path.relative_to(directory).with_suffix("").as_posix().lower()))
        series.setdefault(words, []).append(path)
    # A word that all names share, such as that of the sample, identifies no role.
    shared_words = set.intersection(*map(set, series))

    def has_word(words: Sequence[str], pattern: re.Pattern[str]) -> bool:
        return any(pattern.fullmatch(word) for word in set(words) - shared_words)

    roles: dict[str, list[Path]] = {"flats": [], "darks": []}
    candidates = {}
    for words, paths in series.items():
        if has_word(words, _DARK_PATTERN):
            roles["darks"] += paths
        elif has_word(words, _FLAT_PATTERN):
            roles["flats"] += paths
        else:
            candidates[words] = paths
    named = [paths for words, paths in candidates.items() if has_word(words, _PROJECTION_PATTERN)]
    # Single files beside a numbered series are previews, or the results of an earlier run.
    numbered = [paths for paths in candidates.values() if len(paths) > 1]
    projections = next((choice for choice in (named, numbered, list(candidates.values())) if len(choice) == 1), None)
    if projections is None:
        examples = ", ".join(str(paths[0].relative_to(directory)) for paths in candidates.values()) or "none"
        raise ValueError(
            f"expected one series of projections, but found {examples}. Name the flats flat*.tif and the darks "
            "dark*.tif, and move any other images away."
        )
    return roles | {"projections": projections[0]}


def _find_angle_file(directory: Path) -> Path | None:
    """Return the file of angles in a scan's directory, if it has one."""
    paths = [path for path in _list_visible_files(directory) if _ANGLE_FILE_PATTERN.fullmatch(path.name)]
    if len(paths) > 1:
        raise ValueError(f"several files may hold the angles: {', '.join(path.name for path in paths)}. Keep one.")
    return paths[0] if paths else None


def list_scan_files(path: Path) -> list[Path]:
    """List the files that `open_scan` reads for `path`.

    Raises:
        ValueError: `path` is a directory that does not hold one scan.
    """
    if not is_scan_directory(path):
        return [path]
    with wrap_decoding_errors(path):
        angle_path = _find_angle_file(path)
        frame_paths = [frame_path for paths in _group_frame_files(path).values() for frame_path in paths]
    return frame_paths if angle_path is None else [*frame_paths, angle_path]


@dataclass(frozen=True)
class _TiffFrames:
    """The pages of TIFF files, in order."""

    paths: Sequence[Path]
    shape: tuple[int, ...]

    def read_rows(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        frames = []
        for path in self.paths:
            with wrap_decoding_errors(path), tifffile.TiffFile(path) as file:
                for series in file.series:
                    values = series.asarray(out="memmap" if series.dataoffset else None)
                    frames.append(values.reshape(-1, *self.shape[1:])[:, rows])
        return np.concatenate(frames)


def _open_tiff_frames(paths: Sequence[Path]) -> _TiffFrames:
    """Check that the TIFF files `paths` hold grayscale frames of one shape, and count these."""
    frame_count = 0
    frame_shape = None
    for path in paths:
        with wrap_decoding_errors(path), tifffile.TiffFile(path) as file:
            layouts = [(series.shape, series.keyframe.samplesperpixel) for series in file.series]
        for shape, sample_count in layouts:
            frame_shape = frame_shape or shape[-2:]
            if sample_count > 1 and shape[-1] == sample_count:
                raise ValueError(f"{path} is a color image, but a frame must be grayscale.")
            if shape[-2:] != frame_shape:
                raise ValueError(f"{path} has frames of shape {shape[-2:]}, but {paths[0].name} has {frame_shape}.")
            frame_count += int(np.prod(shape[:-2]))
    if frame_shape is None:
        raise ValueError(f"{paths[0]} holds no image.")
    return _TiffFrames(paths, (frame_count, *frame_shape))


def open_frames(path: Path) -> Frames:
    """Open the flats or darks in a TIFF or `.npy` file. A 2-D array is one frame.

    Raises:
        ValueError: The file cannot be read.
    """
    if _is_tiff_name(path):
        return _open_tiff_frames([path])
    with wrap_decoding_errors(path):
        values = np.atleast_2d(np.load(path, mmap_mode="r"))
        return ArrayFrames(values.reshape(-1, *values.shape[-2:]))


def read_angles(path: Path) -> NDArray[np.float64]:
    """Read one row or column of angles from a text or `.npy` file. A first column that counts the rows is ignored.

    Raises:
        ValueError: The file cannot be read, or holds a table of other numbers.
    """
    with wrap_decoding_errors(path):
        table = np.atleast_2d(np.load(path) if path.suffix.lower() == ".npy" else read_text_matrix(path))
        if table.shape[1:] == (2,) and len(table) > 1 and (np.diff(table[:, 0]) == 1).all():
            table = table[:, 1:]
        if table.size != max(table.shape):
            raise ValueError(f"it holds a table of shape {table.shape}; expected one angle for each projection.")
        return table.astype(np.float64).ravel()


def _open_directory(directory: Path) -> Scan:
    """Open the scan in a directory of TIFF files."""
    with wrap_decoding_errors(directory):
        roles = _group_frame_files(directory)
        angle_path = _find_angle_file(directory)
    return Scan(
        projections=_open_tiff_frames(roles["projections"]),
        flats=_open_tiff_frames(roles["flats"]) if roles["flats"] else None,
        darks=_open_tiff_frames(roles["darks"]) if roles["darks"] else None,
        angles=None if angle_path is None else read_angles(angle_path),
    )


@dataclass(frozen=True)
class _FramesWithSource:
    """Frames whose read errors name their file."""

    frames: Frames
    path: Path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frames.shape

    def read_rows(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        with wrap_decoding_errors(self.path):
            return self.frames.read_rows(rows)


@contextmanager
def open_scan(path: Path, group_name: str | None = None) -> Iterator[Scan]:
    """Open a CT scan.

    Args:
        path: A Data Exchange or NXtomo file; a directory of TIFF frames; or a TIFF or `.npy` file that holds only
            projections, with the shape (angles, rows, detector) or (angles, detector).
        group_name: The scan's group in an HDF5 file that holds several.

    Yields:
        The scan, whose frames can be read until the context exits.

    Raises:
        ValueError: It cannot be read.
    """
    with ExitStack() as open_files:
        if path.is_dir():
            scan = _open_directory(path)
        elif _is_tiff_name(path) or path.suffix.lower() == ".npy":
            frames = open_frames(path)
            if frames.shape[0] == 1:
                frames = ArrayFrames(frames.read_rows(np.arange(frames.shape[1]))[0])
            scan = Scan(projections=frames)
        else:
            with wrap_decoding_errors(path):
                scan = read_hdf5_scan(open_files.enter_context(h5py.File(path)), group_name)
            scan = replace(scan, projections=_FramesWithSource(scan.projections, path))
        yield scan
