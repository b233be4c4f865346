"""Pair each input file with its output, and check that no input would be overwritten."""

import os
from collections import Counter
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from .. import io
from ._options import CtOptions, DeblurOptions, DemosaicOptions, MriOptions, RestoreOptions


@dataclass(frozen=True, kw_only=True)
class FilePaths:
    """One input file, its output, and the requested auxiliary outputs by their keys in `FileResult`."""

    input_path: Path
    output_path: Path
    auxiliary_paths: dict[str, Path]

    def to_absolute(self) -> "FilePaths":
        """Return the same paths, in a form that does not depend on the working directory."""
        return FilePaths(
            input_path=self.input_path.absolute(),
            output_path=self.output_path.absolute(),
            auxiliary_paths={name: path.absolute() for name, path in self.auxiliary_paths.items()},
        )


def list_option_files(options: RestoreOptions) -> dict[str, list[Path]]:
    """Return the existing files that `options` names, such as masks, kernels and models, and their components."""
    option_files = {}
    for field in fields(options):
        value = getattr(options, field.name)
        if field.name == "denoiser" and value:
            # This may instead be the name of a bundled prior.
            value = Path(value)
        elements = list(value) if isinstance(value, tuple) else [value]
        if all(isinstance(element, Path) and element.exists() for element in elements):
            components = [component for path in elements for component in _list_components(path, options)]
            option_files[field.name] = [path for path in components if path.is_file() or io.is_zarr_store(path)]
    return option_files


def to_worker_options[OptionsT: RestoreOptions](options: OptionsT) -> OptionsT:
    """Return the options for a worker of a cluster, which has another working directory and no terminal."""
    changes: dict[str, Any] = {"scheduler": None, "progress": False}
    for name in list_option_files(options):
        value = getattr(options, name)
        changes[name] = tuple(path.absolute() for path in value) if isinstance(value, tuple) else Path(value).absolute()
    return replace(options, **changes)


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which all links to a file share, or None if `path` does not exist."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_dev, status.st_ino


def is_input_collection(path: Path, options: RestoreOptions) -> bool:
    """Return whether `path` is a directory of separate inputs, and not one image or scan."""
    if isinstance(options, CtOptions):
        return path.is_dir() and not io.is_scan_directory(path)
    return path.is_dir() if isinstance(options, MriOptions) else io.is_collection(path)


def list_input_files(path: Path, options: RestoreOptions) -> list[Path]:
    """Return the files that make up the input `path`, or raise a `ValueError` if it cannot be read."""
    return io.list_scan_files(path) if isinstance(options, CtOptions) else io.list_component_files(path)


def _list_components(path: Path, options: RestoreOptions) -> list[Path]:
    """Return the files that make up the input `path`. An unreadable file fails later, when it is restored."""
    try:
        return list_input_files(path, options)
    except ValueError:
        return [path]


def _build_output_name(input_path: Path, options: RestoreOptions) -> str:
    """Return the name of the output for `input_path` within an output directory."""
    input_format = io.identify_format(input_path)
    stem = Path(os.path.abspath(input_path)).name  # noqa: PTH100  # `resolve` would follow a link to another name.
    # The name of a DICOM file or directory is often an identifier with dots.
    if input_format not in io.DICOM_SUFFIXES or io.get_suffix(input_path) in io.DICOM_SUFFIXES:
        stem = stem[: len(stem) - len(io.get_suffix(input_path))]
    if options.format:
        return f"{stem}.{options.format.lstrip('.')}"
    if isinstance(options, MriOptions) or input_path.suffix.lower() == ".mat":
        return f"{stem}.h5"
    if isinstance(options, CtOptions) or io.get_suffix(input_path) in io.CAMERA_RAW_SUFFIXES:
        return f"{stem}.tif"
    if input_format in io.DICOM_SUFFIXES:
        return f"{stem}.nii.gz"
    if input_format in io.MICROSCOPE_SUFFIXES:
        return f"{stem}.ome.tif"
    return input_path.name if io.get_suffix(input_path) == input_format else stem + input_format


def _build_file_paths(input_path: Path, output_path: Path, options: RestoreOptions) -> FilePaths:
    """Add the auxiliary outputs that `options` requests, next to `output_path`."""
    auxiliary_paths = {}
    if options.samples:
        auxiliary_paths["spread"] = output_path.with_suffix(".spread.tif")
    if options.report:
        auxiliary_paths["report"] = output_path.with_suffix(".report.png")
    if isinstance(options, DeblurOptions) and options.save_kernel:
        auxiliary_paths["kernel"] = output_path.with_suffix(".kernel.tif")
    return FilePaths(input_path=input_path, output_path=output_path, auxiliary_paths=auxiliary_paths)


def _list_ignored_paths(input_directory: Path, output_directory: Path, supported_paths: list[Path]) -> list[Path]:
    """Return the visible entries of `input_directory` that are not read."""
    read_paths = {*supported_paths, *(path.with_suffix(".hdr") for path in supported_paths)}
    output_id = _get_file_id(output_directory)
    return sorted(
        path
        for path in input_directory.iterdir()
        if path not in read_paths and not path.name.startswith(".") and _get_file_id(path) != output_id
    )


def _require_distinct_outputs(files: list[FilePaths], option_paths: list[Path], options: RestoreOptions) -> None:
    """Raise a `ValueError` if an output is also an input, or the output of another file."""
    input_paths = option_paths + [
        component for file in files for component in _list_components(file.input_path, options)
    ]
    input_ids = set(map(_get_file_id, input_paths)) - {None}
    resolved_inputs = [path.resolve() for path in input_paths]
    stores = {path for path in resolved_inputs if io.is_zarr_store(path)}
    input_directories = {parent for path in resolved_inputs for parent in path.parents}
    writer_counts = Counter(path for file in files for path in (file.output_path, *file.auxiliary_paths.values()))
    for path, writer_count in writer_counts.items():
        if _get_file_id(path) in input_ids:
            raise ValueError(f"{path} is an input, and would be overwritten: choose another output.")
        resolved_path = path.resolve()
        if enclosing_stores := stores.intersection(resolved_path.parents):
            raise ValueError(f"{path} is inside the input {enclosing_stores.pop()}: choose another output.")
        if resolved_path in input_directories:
            raise ValueError(f"{path} contains an input, which would be deleted: choose another output.")
        if writer_count > 1:
            raise ValueError(f"{writer_count} inputs would all be written to {path}: rename them.")


def resolve_paths(input_path: Path, output: str, options: RestoreOptions) -> tuple[list[FilePaths], list[Path]]:
    """List the files to restore.

    Args:
        input_path: A file, a Zarr store, a DICOM series, or a directory of those.
        output: The output path as text, because a trailing separator marks a directory and `Path` drops it.
        options: The validated options.

    Returns:
        The paths for each input file, sorted, and the entries of an input directory that are ignored.

    Raises:
        ValueError: There is no input, or an output would replace an input or another output.
    """
    output_path = Path(output)
    option_paths = [path for paths in list_option_files(options).values() for path in paths]
    is_collection = is_input_collection(input_path, options)
    if is_collection:
        if io.is_zarr_output(output_path):
            raise ValueError(f"The input is a directory of images, but {output_path} is one image: use --format zarr.")
        if output_path.is_file():
            raise ValueError(f"The input is a directory, so the output must be one, but {output_path} is a file.")
        suffixes = io.KSPACE_SUFFIXES if isinstance(options, MriOptions) else io.IMAGE_SUFFIXES
        if isinstance(options, DemosaicOptions):
            suffixes = (*suffixes, *io.CAMERA_RAW_SUFFIXES)
        if isinstance(options, CtOptions):
            suffixes = io.SCAN_SUFFIXES
        supported_paths = io.list_files(input_path, suffixes)
        option_ids = set(map(_get_file_id, option_paths))
        # An image that spans several files is restored once, under the name of its first file.
        input_paths = [
            path
            for path in supported_paths
            if _get_file_id(path) not in option_ids
            and (path.is_dir() or _get_file_id(_list_components(path, options)[0]) == _get_file_id(path))
            and _get_file_id(path) != _get_file_id(output_path)
        ]
        ignored_paths = _list_ignored_paths(input_path, output_path, supported_paths)
    elif input_path.exists():
        input_paths = [input_path]
        ignored_paths = []
    else:
        raise ValueError(f"The input {input_path} does not exist.")

    names_directory = (
        output_path.is_dir() or output.endswith(("/", os.sep)) or (input_path.is_dir() and not output_path.suffix)
    )
    if is_collection or (names_directory and not io.is_zarr_output(output_path)):
        files = [
            _build_file_paths(path, output_path / _build_output_name(path, options), options) for path in input_paths
        ]
    else:
        files = [_build_file_paths(input_path, output_path, options)]
    _require_distinct_outputs(files, option_paths, options)
    return files, ignored_paths
