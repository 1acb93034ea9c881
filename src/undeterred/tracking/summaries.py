"""Translate TensorBoard's `Summary` messages into records.

Messages are read by their fields alone, as TensorBoard, tensorboardX and TensorFlow each have
classes of their own for them.
"""

import importlib
import io
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from undeterred.journal import records
from undeterred.tracking import media

# TensorFlow's numeric types by their numbers: the field that lists values, and `struct`'s code.
_NUMBERS = {
    1: ("float_val", "f"),
    2: ("double_val", "d"),
    3: ("int_val", "i"),
    9: ("int64_val", "q"),
    10: ("bool_val", "?"),
    19: ("half_val", "e"),
}
_STRING = 7
_PNG = b"\x89PNG"


def records_of(
    summary: Any, step: int, wall_time: float, *, prefix: str = ""
) -> Iterator[records.Record]:
    """Scalars, images, histograms, text and hyperparameters. `prefix` goes before each tag."""
    scalars = {}
    for value in summary.value:
        tag, field = prefix + value.tag, value.WhichOneof("value")
        plugin = value.metadata.plugin_data.plugin_name
        if field == "simple_value":
            scalars[tag] = value.simple_value
        elif plugin == "hparams":
            if hparams := _hparams(value.metadata.plugin_data.content):
                yield records.Hparams(hparams)
        elif field == "tensor" and plugin in ("scalars", "") and not value.tensor.tensor_shape.dim:
            for number in _numbers(value.tensor):
                scalars[tag] = number
        elif field == "tensor" and plugin in ("text", "") and value.tensor.dtype == _STRING:
            text = b"\n".join(value.tensor.string_val).decode(errors="replace")
            lines = f"{tag.removesuffix('/text_summary')}: {text}".splitlines()
            yield records.LogLines(wall_time, 0, "stdout", lines)
        else:
            for index, (kind, data) in enumerate(_media(value, field, plugin)):
                name = f"{tag}/{index}" if index else tag
                title, _, series = name.partition("/")
                yield records.Media(kind, title, series or title, step, wall_time, data)
    if scalars:
        yield records.Scalars(records.TRAINING, step, wall_time, scalars)


def _media(value: Any, field: str, plugin: str) -> Iterator[tuple[records.MediaKind, bytes]]:
    if field == "image":
        yield _image(value.image.encoded_image_string)
    elif field == "histo" and value.histo.bucket:
        yield _histogram(value.histo)
    elif plugin == "images":
        yield from map(_image, value.tensor.string_val[2:])  # After the width and the height.
    elif plugin == "histograms" and (cells := _numbers(value.tensor)):
        lefts, rights, counts = cells[0::3], cells[1::3], cells[2::3]
        yield media.histogram_of_counts(counts, [lefts[0], *rights])


def _image(encoded: bytes) -> tuple[records.MediaKind, bytes]:
    if encoded.startswith(_PNG):
        return records.MediaKind.IMAGE, encoded
    import PIL.Image

    return media.image(PIL.Image.open(io.BytesIO(encoded)))


def _histogram(histogram: Any) -> tuple[records.MediaKind, bytes]:
    """Convert a histogram of right edges, whose outer buckets may be empty or infinite."""
    counts, rights = list(histogram.bucket), list(histogram.bucket_limit)
    filled = [index for index, count in enumerate(counts) if count] or [0]
    first, last = filled[0], filled[-1]
    edges = [histogram.min, *rights[first:last], histogram.max]
    return media.histogram_of_counts(counts[first : last + 1], edges)


def _numbers(tensor: Any) -> Sequence[float]:
    if tensor.dtype not in _NUMBERS:
        return []
    field, code = _NUMBERS[tensor.dtype]
    packed = tensor.tensor_content
    if field == "half_val" and not packed:  # These are listed as their bits.
        packed = struct.pack(f"<{len(tensor.half_val)}H", *tensor.half_val)
    if packed:
        return [float(number) for (number,) in struct.iter_unpack(f"<{code}", packed)]
    return [float(number) for number in getattr(tensor, field)]


def _hparams(content: bytes) -> dict[str, Any]:
    protos = importlib.import_module("tensorboard.plugins.hparams.plugin_data_pb2")
    session = protos.HParamsPluginData.FromString(content).session_start_info
    hparams = {}
    for name, value in session.hparams.items():
        if (field := value.WhichOneof("kind")) in ("number_value", "string_value", "bool_value"):
            given = getattr(value, field)
            is_whole = isinstance(given, float) and given.is_integer() and abs(given) < 2**53
            hparams[name] = int(given) if is_whole else given
    return dict(sorted(hparams.items()))
