"""Reads the `.metadata` of a `torch.distributed.checkpoint` folder, without torch.

The file is a pickle, which can name any code. Here it can name only torch's metadata classes, and
gets inert stand-ins for those, so that nothing is imported or run.
"""

import io
import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from constraints.errors import InputError
from constraints.files.text import read_bytes

METADATA = ".metadata"
_MOST_MIB = 2048
_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.metadata:(Metadata|MetadataIndex|StorageMeta|TensorProperties"
    r"|(Tensor|Bytes|Chunk)StorageMetadata|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.filesystem:_StorageInfo"
    r"|torch\.distributed\._shard\.sharded_tensor\.metadata:(TensorProperties|MEM_FORMAT_ENCODING)"
    r"|torch\.serialization:_get_layout"
    r"|torch:(bool|(u?int|qu?int|b?float|complex)\d\w*)"
    # The folder that it was saved to.
    r"|pathlib(\._local)?:(Pure)?(Posix|Windows)?Path"
)
_CONTAINERS = {"torch:Size": tuple, "collections:OrderedDict": OrderedDict}
_RANK_OF_FILE = re.compile(r"__(\d{1,5})_\d+\.\w+$")


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    # The rank whose file holds it.
    rank: int


class Saved(NamedTuple):
    """One value of the state dict. A value that is no tensor has no shape and no chunks."""

    shape: tuple[int, ...]
    chunks: list[Chunk]


class _StandIn:
    """An inert stand-in for any pickled class. It keeps only attributes pickled by name."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _ForeignError(Exception):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        label = f"{module}:{name}"
        if label not in _CONTAINERS and not _CLASSES.fullmatch(label):
            raise _ForeignError(f"{module}.{name}")
        return _CONTAINERS.get(label, _StandIn)


def read_metadata(folder: Path) -> dict[str, Saved]:
    """What the checkpoint holds, by the keys of its flattened state dict."""
    path = folder / METADATA
    content = read_bytes(path, _MOST_MIB)
    try:
        return _saved_values(_Unpickler(io.BytesIO(content)).load())
    except _ForeignError as error:
        raise InputError(
            f"{path} names {str(error)!r:.100}, which is none of torch's metadata classes, so it "
            "was not loaded. Give a folder that torch.distributed.checkpoint.save() wrote."
        ) from None
    # A damaged pickle can raise anything.
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or not from torch.distributed.checkpoint "
            f"({type(error).__name__}: {str(error)!r:.100}). Restore it, or give another folder."
        ) from None


def _saved_values(metadata: Any) -> dict[str, Saved]:
    ranks = {}
    files = getattr(metadata, "storage_data", None)
    for index, stored in files.items() if isinstance(files, dict) else ():
        if found := _RANK_OF_FILE.search(str(getattr(stored, "relative_path", ""))):
            ranks[index.fqn, getattr(index, "offset", None)] = int(found[1])
    values = {}
    for key, value in metadata.state_dict_metadata.items():
        chunks = [
            Chunk(_extents(one.offsets), _extents(one.sizes), ranks.get((key, one.offsets), 0))
            for one in getattr(value, "chunks", ())
        ]
        shape = _extents(getattr(value, "size", ()))
        if any(not len(one.offsets) == len(one.sizes) == len(shape) for one in chunks):
            raise ValueError(f"the chunks of {key} do not have its dimensions")
        values[str(key)] = Saved(shape, chunks)
    return values


def _extents(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("a size is no whole number")
    return tuple(values)
