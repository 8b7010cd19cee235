"""A caller's arrays, checked and made into the bytes that the native half takes."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _native
from .errors import InputError

Floats: TypeAlias = NDArray[np.float32]
Encoded: TypeAlias = tuple[bytes, tuple[int, ...]]

# DLPack's numbers for CUDA's plain and managed memory, and for its default stream.
CUDA_DEVICES, DEFAULT_STREAM = (2, 13), 1


def capsule(what: str, tensor: Any) -> object:  # noqa: ANN401
    """The tensor's owner makes CUDA's default stream wait for the work that writes it."""
    try:
        stream = DEFAULT_STREAM if tensor.__dlpack_device__()[0] in CUDA_DEVICES else None
        try:
            return tensor.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # an owner from before DLPack 1.0
            return tensor.__dlpack__(stream=stream)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{what} is no DLPack tensor that can be lent ({error})") from error


def on_host(what: str, values: object) -> NDArray[Any]:
    if isinstance(values, np.ndarray) or not hasattr(values, "__dlpack__"):
        try:
            return np.asarray(values)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{what} is no array of numbers ({error})") from error
    lent = capsule(what, values)
    try:
        data, shape, floating = _native.read(lent)
    except InputError as error:
        raise InputError(f"{what}: {error}") from None
    array = np.frombuffer(data, np.float64).reshape(shape)
    return array if floating else array.clip(-(2**62), 2**62).astype(np.int64)


def encode(
    what: str, values: object, integer: type[np.integer[Any]] | None = None, axes: int | None = None
) -> Encoded:
    """No value wraps, and none is cut to an integer."""
    array = on_host(what, values)
    if axes is not None and array.ndim != axes:
        needed = ["one axis", "two axes", "three axes"][axes - 1]
        raise InputError(f"{what} has shape {array.shape}, and needs {needed}")
    if array.size and array.dtype.kind not in ("iu" if integer else "biuf"):
        raise InputError(f"{what} holds {array.dtype}, and needs {'integers' if integer else 'numbers'}")
    converted = array.astype(integer or np.float32)
    if integer and (converted != array).any():
        raise InputError(f"{what} holds {array[converted != array][0]}, which is out of range")
    return converted.tobytes(), array.shape


def encode_lists(name: str, lists: Iterable[Any]) -> list[Encoded]:
    return [encode(f"example {index}: `{name}`", values, axes=1) for index, values in enumerate(lists)]


def floats(data: bytearray) -> Floats:
    return np.frombuffer(data, np.float32)
