"""A pydicom plugin that decodes lossless JPEG and JPEG-LS, which archives use most, with imagecodecs."""

from contextlib import suppress
from typing import Any

import imagecodecs

_LOSSLESS_JPEG_SYNTAXES = ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70")
_JPEG_LS_SYNTAXES = ("1.2.840.10008.1.2.4.80", "1.2.840.10008.1.2.4.81")


def is_available(_syntax: str) -> bool:
    """Return True. pydicom requires this function of a plugin."""
    return True


def decode_frame(content: bytes, runner: Any) -> bytes:
    """Decode one frame, and describe its layout to pydicom's `DecodeRunner`."""
    is_jpeg_ls = runner.transfer_syntax in _JPEG_LS_SYNTAXES
    values = imagecodecs.jpegls_decode(content) if is_jpeg_ls else imagecodecs.jpeg8_decode(content)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    runner.set_option("planar_configuration", 0)
    return bytes(values.tobytes())


def register_decoders(pixels_module: Any) -> None:
    """Add this plugin to `pydicom.pixels`, unless it is already there."""
    for syntax in (*_LOSSLESS_JPEG_SYNTAXES, *_JPEG_LS_SYNTAXES):
        with suppress(ValueError):
            pixels_module.get_decoder(syntax).add_plugin("imagecodecs", (__name__, decode_frame.__name__))
