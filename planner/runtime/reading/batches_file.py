"""Reads batches that `torch.save` wrote, and runs none of the code that such a file can hold."""

import os
import pickle
from typing import Any

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor

from constraints.errors import InputError

_REMEDY = "Write it with torch.save([batch.sparse_features for batch in batches], path)."


def load_batches(path: str | os.PathLike[str]) -> list[Any]:
    name = repr(os.fspath(path))
    try:
        with torch.serialization.safe_globals([KeyedJaggedTensor, JaggedTensor]):
            batches = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError):
        batches = None
    batches = list(batches) if isinstance(batches, list | tuple) else [batches]
    if not batches or not all(isinstance(batch, KeyedJaggedTensor) for batch in batches):
        raise InputError(f"{name} is not a list of KeyedJaggedTensors. {_REMEDY}")
    return batches
