"""Turn files, arrays and tensors into PNG."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from undeterred.tracking import foreign

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_CHANNELS = (1, 3, 4)


def to_png(value: Any, layout: str | None) -> bytes:
    if layout not in (None, "CHW", "HWC"):
        raise ValueError(f"layout must be 'CHW' or 'HWC', not {layout!r}.")
    if not isinstance(value, str | os.PathLike | Image.Image):
        image = _from_array(value, layout)
    elif layout is not None:
        raise ValueError("layout goes only with an array or a tensor.")
    else:
        image = _in_png_mode(value if isinstance(value, Image.Image) else _from_file(value))
    buffer = io.BytesIO()
    # Training waits for this, and higher levels take several times as long to save little.
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    image.load()
    return image


def _from_file(path: "str | os.PathLike[str]") -> Image.Image:
    try:
        with Image.open(Path(path).expanduser()) as opened:
            return ImageOps.exif_transpose(opened)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read an image from {os.fspath(path)!r}: {error}") from None


def _in_png_mode(image: Image.Image) -> Image.Image:
    if image.mode in PNG_MODES:
        return image
    if image.mode.startswith(("I", "F")):
        return _from_array(np.asarray(image), None)
    return image.convert("RGBA" if image.mode in ("PA", "RGBa") else "RGB")


def _from_array(value: Any, layout: str | None) -> Image.Image:
    pixels = foreign.numbers(value, "an image")
    shape = pixels.shape
    if pixels.ndim not in (2, 3) or not pixels.size:
        advice = " Log a batch's images one by one, or as a grid." if pixels.ndim == 4 else ""
        raise ValueError(f"An image's shape is HW, CHW or HWC, unlike {shape}.{advice}")
    if pixels.ndim == 3:
        if (layout or _likely_layout(shape, foreign.is_tensor(value))) == "CHW":
            pixels = pixels.transpose(1, 2, 0)
        if pixels.shape[2] not in _CHANNELS:
            read_as = f" as {layout}" if layout else ""
            raise ValueError(f"An image has 1, 3 or 4 channels, unlike {shape}{read_as}.")
        if pixels.shape[2] == 1:
            pixels = pixels[:, :, 0]
    return Image.fromarray(_to_uint8(pixels))


def _likely_layout(shape: tuple[int, ...], is_tensor: bool) -> str:
    """Guess CHW or HWC. Where both ends could be the channels, the library's habit decides."""
    first, last = shape[0] in _CHANNELS, shape[-1] in _CHANNELS
    return "CHW" if first and (is_tensor or not last) else "HWC"


def _to_uint8(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale to bytes, widening the usual range, as clipping would blank a normalized image."""
    if pixels.dtype == np.uint8:
        return pixels
    usual_white = 255 if pixels.dtype.kind in "iu" else 1
    values = pixels.astype(np.float64)
    finite = np.isfinite(values)
    black, white = (
        values.min(where=finite, initial=0),
        values.max(where=finite, initial=usual_white),
    )
    # In halves, since the distance between two floats can overflow.
    fractions = (values / 2 - black / 2) / (white / 2 - black / 2)
    levels: NDArray[np.uint8] = np.rint(np.nan_to_num(fractions.clip(0, 1)) * 255).astype(np.uint8)
    return levels
