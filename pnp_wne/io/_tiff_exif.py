"""The EXIF and GPS directories of a TIFF page. tifffile does not write them, so Pillow's encoding is appended."""

import os
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import BinaryIO

import tifffile
from PIL import ExifTags, Image, TiffImagePlugin

_DIRECTORY_CODES = (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo)
_HEADER_BYTES = 16


def _get_placeholder_code(code: int) -> int:
    """Return an unassigned tag code that tifffile accepts, and sorts to the same position as `code`."""
    return code - 1


def _get_directory(exif: Image.Exif, code: int) -> dict[int, object]:
    """Return the entries of one directory, with the nested one in place of its offset."""
    entries = dict(exif.get_ifd(code))
    if code == ExifTags.IFD.Exif and ExifTags.IFD.Interop in entries:
        entries[ExifTags.IFD.Interop] = exif.get_ifd(ExifTags.IFD.Interop)
    return entries


def read_exif_directories(tiff_page: tifffile.TiffPage) -> Image.Exif:
    """Return the EXIF and GPS directories of a page. They are omitted if they are damaged."""
    exif = Image.Exif()
    codes = [code for code in _DIRECTORY_CODES if code in tiff_page.tags]
    if not codes:
        return exif
    file = tiff_page.parent
    source = Image.Exif()
    source.endian = file.byteorder
    source.bigtiff = file.is_bigtiff
    with suppress(OSError, ValueError, TypeError, struct.error):
        source.load_from_fp(file.filehandle, tiff_page.offset)  # type: ignore[arg-type]  # It has `read` and `seek`.
        directories = Image.Exif()
        directories.update({code: _get_directory(source, code) for code in codes})
        exif.load(directories.tobytes())
    return exif


def build_placeholder_tags(exif: Image.Exif) -> list[tuple[int, str, int, object, bool]]:
    """Return the `extratags` that `append_exif_directories` turns into the offsets of the directories."""
    return [(_get_placeholder_code(code), "I", 1, 0, True) for code in _DIRECTORY_CODES if exif.get_ifd(code)]


def append_exif_directories(file: BinaryIO, exif_by_page: Mapping[int, Image.Exif]) -> None:
    """Complete a TIFF file whose pages have the tags of `build_placeholder_tags`.

    Args:
        file: The finished file, open for reading and writing.
        exif_by_page: The argument of `build_placeholder_tags`, by the index of its page.
    """
    directories = [
        (page_index, code, _get_directory(exif, code))
        for page_index, exif in exif_by_page.items()
        for code in _DIRECTORY_CODES
        if exif.get_ifd(code)
    ]
    if not directories:
        return
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        layout = tiff.tiff
        tags = [tiff.pages[index].aspage().tags[_get_placeholder_code(code)] for index, code, _ in directories]
    for tag, (_, code, entries) in zip(tags, directories, strict=True):
        directory = TiffImagePlugin.ImageFileDirectory_v2(header if layout.is_bigtiff else header[:8], group=code)
        directory.update(entries)
        # A directory starts on a word boundary.
        file.write(bytes(file.seek(0, os.SEEK_END) % 2))
        offset = file.tell()
        file.write(directory.tobytes(offset))
        pointer_type = tifffile.DATATYPE.LONG8 if layout.is_bigtiff else tifffile.DATATYPE.LONG
        file.seek(tag.offset)
        file.write(
            struct.pack(layout.byteorder + ("HHQQ" if layout.is_bigtiff else "HHII"), code, pointer_type, 1, offset)
        )
