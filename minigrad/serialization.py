"""Weights and checkpoints as safetensors files, which hold data and never code.

A flat dict of arrays is stored as it is, so PyTorch reads it. Anything else also gets a JSON
outline in the file's metadata, which says where each array belongs and holds the other values.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .autograd.tensor import Tensor
from .files import write_atomically

FORMAT_VERSION = 1
METADATA_KEY = "minigrad"
SEQUENCES = {"list": list, "tuple": tuple}
PLAIN = {type(None), bool, int, float, str}  # what JSON holds as it is

MAX_HEADER = 100_000_000  # bytes; safetensors' limit for the outline and the list of arrays
MAX_ARRAYS = MAX_HEADER // 50  # since each array takes more than 50 bytes of the header
TOO_LARGE = (
    "Cannot save this dict: apart from the contents of arrays, a file holds at most "
    f"{MAX_HEADER // 10**6} MB. Make each long list one array, as in np.array(losses)."
)


def save(state: Mapping[Any, Any], path: str | os.PathLike[str]) -> None:
    """Store a dict of arrays, numbers, strings and None, nested in dicts, lists and tuples.

    Tensors are stored as arrays, and named tuples as plain ones. Keys are strings or integers.
    Arrays may be of any size, but all the rest must fit in 100 MB. The file is written beside
    `path` and then renamed, so a save that fails leaves an earlier file whole.

    The format is safetensors. A flat dict of arrays with string keys has no metadata, and PyTorch
    reads it. Any other dict stores each array under its path, such as "model/weight", and has the
    JSON `{"version": 1, "outline": ...}` in the metadata entry "minigrad". In the outline, a value
    is `{"dict": [[key, value], ...]}`, `{"list": [...]}`, `{"tuple": [...]}`, `{"array": name}`,
    `{"scalar": name}` for a NumPy scalar, or else itself.
    """
    import safetensors.numpy

    if not isinstance(state, Mapping):
        raise TypeError(
            f"save takes a dict and then a path, as in mg.save(model.state_dict(), path); "
            f"got {type(state).__name__}."
        )
    arrays: dict[str, np.ndarray] = {}
    outline = _outline(state, (), arrays)
    is_flat = all(entry == {"array": key} for key, entry in outline["dict"])
    description = json.dumps({"version": FORMAT_VERSION, "outline": outline})
    try:
        content = safetensors.numpy.save(arrays, None if is_flat else {METADATA_KEY: description})
    except safetensors.SafetensorError as error:
        raise ValueError(TOO_LARGE) from error
    if int.from_bytes(content[:8], "little") > MAX_HEADER:  # some versions check only on loading
        raise ValueError(TOO_LARGE)
    write_atomically(path, content)


def _outline(value: Any, path: tuple[Any, ...], arrays: dict[str, np.ndarray]) -> Any:
    """`value` in terms that JSON has. Its arrays go into `arrays`, named by their paths."""
    name = "/".join(map(str, path))
    if isinstance(value, Tensor):
        value = value.numpy()
    if isinstance(value, np.ma.MaskedArray | np.matrix):
        raise TypeError(
            f"Cannot save {name}: a {type(value).__name__} would come back as a plain array. Save "
            "np.asarray of it, and any mask as an array of its own."
        )
    if isinstance(value, np.ndarray | np.number | np.bool_):
        if len(arrays) >= MAX_ARRAYS:
            raise ValueError(TOO_LARGE)
        if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            while name in arrays or name == "__metadata__":
                name += "'"
            arrays[name] = np.asarray(value, value.dtype.newbyteorder("="), order="C")
            return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    elif value is None or isinstance(value, bool | int | float | str):
        return value
    elif isinstance(value, list | tuple):
        members = [
            each if type(each) in PLAIN else _outline(each, (*path, i), arrays)
            for i, each in enumerate(value)
        ]
        return {"list" if isinstance(value, list) else "tuple": members}
    elif isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str | int):
                raise TypeError(f"Cannot save the key {key!r}: keys are strings or integers.")
        return {
            "dict": [[key, _outline(each, (*path, key), arrays)] for key, each in value.items()]
        }
    raise TypeError(
        f"Cannot save {name}: it is a {getattr(value, 'dtype', type(value).__name__)}. A file "
        "holds numeric arrays, numbers, strings and None, in dicts, lists and tuples. For a model "
        "or an optimiser, save its state_dict()."
    )


def load(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Read what `save` stored, or any other safetensors file as a flat dict of arrays.

    NumPy has no bfloat16, so such arrays become float32, which holds their values exactly.

    Loading never runs code. The format has no checksum, so changed bytes inside an array go
    unnoticed.
    """
    import safetensors

    file_path = Path(path).expanduser()
    file_path.open("rb").close()  # for Python's own errors on a missing file or a folder
    try:
        with safetensors.safe_open(file_path, "np") as file:
            description = (file.metadata() or {}).get(METADATA_KEY)
            dtypes = {name: file.get_slice(name).get_dtype() for name in list(file.keys())}
            widened = _bfloat16_arrays(file_path) if "BF16" in dtypes.values() else {}
            arrays = {
                name: widened[name] if name in widened else np.array(file.get_tensor(name))
                for name in dtypes
            }
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file: it is cut short, or of another format "
            f"({error}). Copy it again; or, from PyTorch, write it with "
            "safetensors.torch.save_file instead of torch.save."
        ) from error
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} holds a dtype that NumPy lacks ({error}). Save it again as float32."
        ) from error
    if description is None:
        return arrays

    try:
        stored = json.loads(description)
        if stored["version"] <= FORMAT_VERSION:
            state = dict(_restore(stored["outline"], arrays))
            if arrays:
                raise ValueError(f"it has no place for the arrays {list(arrays)}")
            return state
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged: its outline does not match its arrays ({error!r}). "
            "Use another copy of the checkpoint."
        ) from error
    raise ValueError(
        f"{path} has checkpoint format {stored['version']}, and this minigrad reads up to "
        f"{FORMAT_VERSION}. Upgrade minigrad."
    )


def _bfloat16_arrays(path: Path) -> dict[str, np.ndarray]:
    """A file's bfloat16 arrays as float32. A bfloat16 is the upper 16 bits of a float32."""
    import safetensors

    arrays = {}
    for name, stored in safetensors.deserialize(path.read_bytes()):
        if stored["dtype"] == "BF16":
            bits = np.frombuffer(stored["data"], "<u2").astype(np.uint32) << 16
            arrays[name] = bits.view(np.float32).reshape(stored["shape"])
    return arrays


def _restore(outline: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The reverse of `_outline`. Each array that is used is removed from `arrays`."""
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "dict":
        return {key: _restore(each, arrays) for key, each in content}
    if kind in ("array", "scalar"):
        return arrays.pop(content) if kind == "array" else arrays.pop(content)[()]
    return SEQUENCES[kind](_restore(each, arrays) for each in content)
