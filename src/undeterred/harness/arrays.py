"""Recognise arrays and tensors, and tell quickly whether their contents have changed.

PyTorch is looked up and never imported: a process that has not loaded it holds no tensor.
"""

import hashlib
import sys
from typing import Any

import numpy as np

# Odd, so that flipping the top bit of every word changes each row's sum.
_ROW_WORDS = 1021
_ROW_BYTES = 8 * _ROW_WORDS


def is_tensor(thing: Any) -> bool:
    """Judge by the type alone, since `isinstance` would run the code of a user's proxy."""
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(thing), torch.Tensor)


def is_array(thing: Any) -> bool:
    return issubclass(type(thing), np.ndarray) or is_tensor(thing)


def is_dense(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    return is_plain and tensor.layout is torch.strided and not tensor.is_quantized


def is_plain_tensor(thing: Any) -> bool:
    """Return whether this is a strided tensor of no subclass: not a parameter, nor sharded."""
    torch = sys.modules.get("torch")
    if torch is None or type(thing) is not torch.Tensor:
        return False
    return thing.layout is torch.strided and not thing.is_nested


def is_lazy(array: Any) -> bool:
    return is_tensor(array) and sys.modules["torch"].nn.parameter.is_lazy(array)


def is_mapped(array: Any) -> bool:
    """Whether an array is a view of a file, which may be far larger than memory."""
    while isinstance(array, np.ndarray):
        array = array.base
    return type(array).__name__ == "mmap"


def size_of(array: Any) -> int:
    if not is_tensor(array):
        return int(array.nbytes)
    return 0 if is_lazy(array) else int(array.numel() * array.element_size())


def copy_of(array: Any) -> Any:
    """A copy in host memory."""
    return array.detach().to("cpu", copy=True) if is_tensor(array) else array.copy()


def checksum(array: Any) -> bytes:
    """A digest of an array's type, shape and bytes.

    A tensor's version counter would not do, since a change through `.data` leaves it alone.
    """
    if is_lazy(array) or getattr(array, "is_meta", False):
        return b""
    digest = hashlib.blake2b(digest_size=16)
    for part in _dense_parts(array):
        digest.update(f"{part.dtype}{tuple(part.shape)}".encode())
        for piece in _condensed(_bytes_of(part)):
            digest.update(piece.cpu().numpy() if is_tensor(piece) else piece)
    return digest.digest()


def _dense_parts(array: Any) -> list[Any]:
    if not is_tensor(array):
        return [np.asarray(array)]
    torch, tensor = sys.modules["torch"], array.detach()
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.int_repr()]
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return [sparse.indices(), sparse.values()]
    if names := getattr(tensor, "__tensor_flatten__", None):  # A wrapper around other tensors.
        inner = (getattr(tensor, name) for name in names()[0])
        return [part for each in inner if is_tensor(each) for part in _dense_parts(each)]
    return [tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()]


def _bytes_of(part: Any) -> Any:
    """The bytes of a dense array, on its own device."""
    if not is_tensor(part):
        if part.dtype.hasobject:
            return np.frombuffer(part.tobytes(), np.uint8)
        return np.ascontiguousarray(part).reshape(-1).view(np.uint8)
    span = 1 + sum((size - 1) * step for size, step in zip(part.shape, part.stride(), strict=True))
    # Overlapping windows are read once, and not copied out one by one.
    flat = part.as_strided((span,), (1,)) if 0 < span < part.numel() else part.reshape(-1)
    torch = sys.modules["torch"]
    if flat.stride() != (1,) or (not flat.is_cpu and flat.storage_offset()):
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    return data.numpy() if data.is_cpu else data


def _condensed(data: Any) -> list[Any]:
    """Sums along the rows and the columns of the bytes, laid out as a table of words.

    They take one addition a word, on a GPU too, and still change when two words trade places.
    """
    whole = len(data) - len(data) % _ROW_BYTES
    if not whole:
        return [data]
    word = sys.modules["torch"].int64 if is_tensor(data) else np.int64
    table = data[:whole].view(word).reshape(-1, _ROW_WORDS)
    return [table.sum(0), table.sum(1), data[whole:]]
