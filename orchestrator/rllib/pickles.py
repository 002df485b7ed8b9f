"""RLlib's pickles, written without Ray and read without running anything that they name."""

import contextlib
import io
import math
import pickle
import pickletools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

MAX_VALUES = 20_000
"""An array counts as about 30, whatever its size."""
MAX_CONFIG_VALUES = 200_000
MAX_DEPTH = 32

# The one place of the enum that every release can resolve.
_COMMANDS = b"ray.rllib.env.policy_client\nCommands\n"
_CORES = ("numpy.core", "numpy._core")
_ALLOWED = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    *((f"{core}.multiarray", name) for core in _CORES for name in ("scalar", "_reconstruct")),
    *((f"{core}.numeric", "_frombuffer") for core in _CORES),
}


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Numpy 2's own pickles name a module that numpy 1 lacks, and Ray 2.38 needs numpy 1.
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        return NotImplemented


def request(command: str, fields: Mapping[str, Any]) -> bytes:
    """`fields`, and under "command" the member of Ray's enum: the server refuses the bare name."""
    buffer = io.BytesIO()
    _Writer(buffer, protocol=3).dump(dict(fields))  # the last protocol without frames, so it can be extended
    member = pickle.GLOBAL + _COMMANDS + _text(command) + pickle.TUPLE1 + pickle.REDUCE
    opened = buffer.getvalue().removesuffix(pickle.STOP)
    return opened + _text("command") + member + pickle.SETITEM + pickle.STOP


def _text(word: str) -> bytes:
    return pickle.UNICODE + word.encode() + b"\n"


class _Call:
    """A call that the pickle asks for, written down. Numpy's own rebuilders trust their arguments."""

    __slots__ = ("args", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        self.name, self.args = name, args
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: {}  # noqa: PIE807 - a fresh function, since a pickle can set attributes on it
        if (module, name) not in _ALLOWED:
            raise ValueError(f"it names {f'{module}.{name}'[:100]!r}, which is not on the allow-list")
        return lambda *args: _Call(name, args)


class Placeholder:
    """Stands for an object of any class, and keeps only its state."""

    state: Any = None

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: object) -> "Placeholder":
        return Placeholder()

    def _ignore(self, *_: object) -> None:
        pass

    __setitem__ = append = extend = _ignore


class _PlaceholderReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (Placeholder,), {})


def reply(body: bytes) -> dict[str, Any]:
    """Raises ValueError for anything but a dict of plain values and numeric arrays."""
    with _reading(body, MAX_VALUES):
        found = _plain(_Reader(io.BytesIO(body)).load(), [MAX_VALUES], 0)
    if not isinstance(found, dict):
        raise ValueError("it is not a dict")
    return found


def without_classes(body: bytes) -> Any:
    """Any pickle, with an empty subclass of `Placeholder` for each class and function that it names."""
    with _reading(body, MAX_CONFIG_VALUES):
        return _PlaceholderReader(io.BytesIO(body)).load()


@contextlib.contextmanager
def _reading(body: bytes, most: int) -> Iterator[None]:
    try:
        # The unpickler sets memory aside for whatever length or memo index it is told.
        for count, (opcode, argument, _) in enumerate(pickletools.genops(body)):
            if count > most or (opcode.name.endswith("PUT") and int(argument or 0) > most):
                raise ValueError(f"it holds more than {most:,} values")
            if opcode.name.startswith("EXT"):  # these reach globals through a cache, past find_class
                raise ValueError("it uses pickle's extension registry")
        yield
    except ValueError:
        raise
    except Exception as error:
        raise ValueError(f"it is malformed ({type(error).__name__})") from None


def _plain(value: Any, budget: list[int], depth: int) -> Any:
    budget[0] -= 1
    if budget[0] < 0 or depth > MAX_DEPTH:
        raise ValueError(f"it holds more than {MAX_VALUES:,} values, or is over {MAX_DEPTH} levels deep")
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return type(value)(_plain(item, budget, depth + 1) for item in value)
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return {key: _plain(item, budget, depth + 1) for key, item in value.items()}
    match value:
        case _Call(name="scalar", args=(dtype, data)):
            return _array(data, dtype, (), "C")[()]
        case _Call(name="_reconstruct", state=(_, shape, dtype, fortran, data)):
            return _array(data, dtype, shape, "F" if fortran else "C")
        case _Call(name="_frombuffer", args=(data, dtype, shape, order)):
            return _array(data, dtype, shape, order)
    raise ValueError("it holds something other than numbers, text, arrays, lists and dicts")


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> Any:
    match dtype:
        case _Call(name="dtype", args=(str(code), *_), state=(_, "<" | ">" | "|" as endian, *_)) if (
            re.fullmatch(r"b1|[iu][1248]|f[248]", code)
        ):
            flat = np.frombuffer(data, endian + code)
            if all(type(size) is int for size in shape) and flat.size == math.prod(shape):
                return flat.reshape(shape, order=order)
    raise ValueError("it holds an array that is not a whole array of numbers")
