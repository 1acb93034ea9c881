"""Write an in-memory artifact as one file, and read it back. Nothing is ever pickled."""

import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from undeterred.journal.records import ArtifactKind
from undeterred.system.extras import require
from undeterred.system.masking import Masker
from undeterred.system.missing import is_masked_array
from undeterred.tracking import foreign, tagged


class Format(NamedTuple):
    """`write` fills a folder, or raises a TypeError that says why not. `read` takes the file."""

    fits: Callable[[Any], bool]
    write: Callable[[Any, Path], object]
    read: Callable[[Path], Any]


def _write_dict(value: Any, folder: Path) -> None:
    (folder / "value.json").write_bytes(Masker().data(tagged.dumps(value)))


def _write_array(array: Any, folder: Path) -> None:
    is_numpys_own = array.dtype.isbuiltin != 2
    if array.dtype.hasobject or not is_numpys_own:
        raise TypeError(f"its dtype is {array.dtype}")
    if is_masked_array(array):
        raise TypeError("it is masked")
    np.save(folder / "array.npy", array, allow_pickle=False)


def _write_tensor(tensor: Any, folder: Path) -> None:
    """The file is named after the dtype. One that NumPy lacks is kept as integers, bit for bit."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise TypeError("it is not a plain, dense tensor")
    try:
        array = tensor.numpy(force=True)
    except TypeError:
        bits = getattr(torch, f"int{8 * tensor.element_size()}")
        array = tensor.detach().view(bits).numpy(force=True)
    np.save(folder / f"{str(tensor.dtype).removeprefix('torch.')}.npy", array, allow_pickle=False)


def _read_tensor(path: Path) -> Any:
    require("torch", "Loading a tensor")
    torch = importlib.import_module("torch")
    return torch.from_numpy(np.load(path, allow_pickle=False)).view(getattr(torch, path.stem))


def _is_frame(value: Any) -> bool:
    from narwhals import dependencies as kinds

    return kinds.is_into_dataframe(value) or kinds.is_polars_lazyframe(value)


def _write_frame(frame: Any, folder: Path) -> None:
    """Other libraries' frames are Parquet files, named after the library."""
    if foreign.is_pandas_frame(frame):
        from undeterred.tracking import frames

        frames.write(frame, folder / "dataframe.npz")
    else:
        frame = foreign.as_frame(frame)
        frame.write_parquet(folder / f"{frame.implementation}.parquet")


def _read_frame(path: Path) -> Any:
    if path.suffix == ".parquet":
        import narwhals as nw

        return nw.read_parquet(path, backend=nw.Implementation.from_string(path.stem)).to_native()  # type: ignore[arg-type]
    require("pandas", "Loading a DataFrame")
    from undeterred.tracking import frames

    return frames.read(path)


def _write_image(image: Any, folder: Path) -> None:
    from undeterred.tracking import images

    if getattr(image, "n_frames", 1) > 1:
        raise TypeError("it has several frames")
    if image.mode in images.PNG_MODES:
        image.save(folder / "image.png")
    elif image.mode in ("F", "I", "I;16B", "CMYK", "LAB", "PA"):
        image.save(folder / "image.tiff", compression="raw")
    else:
        raise TypeError(f"neither PNG nor TIFF keeps its mode, {image.mode}")


def _read_image(path: Path) -> Any:
    from undeterred.tracking import images

    return images.from_bytes(path.read_bytes())


FORMATS: Mapping[ArtifactKind, Format] = {
    ArtifactKind.DICT: Format(
        lambda value: isinstance(value, Mapping | list | tuple),
        _write_dict,
        lambda path: tagged.loads(path.read_bytes()),
    ),
    ArtifactKind.BYTES: Format(
        lambda value: isinstance(value, bytes | bytearray),
        lambda value, folder: (folder / "value.bin").write_bytes(value),
        Path.read_bytes,
    ),
    ArtifactKind.ARRAY: Format(
        lambda value: isinstance(value, np.ndarray),
        _write_array,
        lambda path: np.load(path, allow_pickle=False),
    ),
    ArtifactKind.TENSOR: Format(foreign.is_tensor, _write_tensor, _read_tensor),
    ArtifactKind.IMAGE: Format(foreign.is_image, _write_image, _read_image),
    ArtifactKind.DATAFRAME: Format(_is_frame, _write_frame, _read_frame),
}
