"""The base of all frozen, validated data, and field types that several models share."""

import re
import sys
from collections.abc import Sequence
from enum import Enum
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from constraints.errors import InputError, bulleted, suggestion
from constraints.vocabulary import OPTIMIZERS, DType, WeightType

_DTYPE_SPELLINGS = {
    "qint8": "int8",
    "quint8": "int8",
    "quint4x2": "int4",
    "quint2x4": "int2",
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
}


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Declared(Frozen):
    """A model that users construct themselves, so its mistakes are `InputError`s."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            name = f" {fields['name']!r}" if "name" in fields else ""
            faults = describe(error, type(self))
            raise InputError(bulleted(f"{type(self).__name__}{name}:", faults)) from None


def describe(error: ValidationError, model: type[BaseModel]) -> list[str]:
    """One sentence for each fault: the field, the cause and, where known, the remedy."""
    sentences = []
    for fault in error.errors():
        place, given = fault["loc"], fault["input"]
        if fault["type"] == "too_short" and given:
            continue  # Only an echo of the faults in its items.
        if fault["type"] == "extra_forbidden":
            known = _fields_at(model, place[:-1])
            hint = suggestion(str(place[-1]), known) if known else ""
            cause = f"no such field. {hint}".strip()
        elif fault["type"] == "literal_error":
            known = re.findall(r"'([^']*)'", fault["ctx"]["expected"])
            cause = f"{given!r:.60} is not supported. {suggestion(str(given), known)}"
        elif fault["type"] == "value_error":
            cause = str(fault["ctx"]["error"])
        elif fault["type"] == "missing":
            cause = "is required."
        else:
            cause = f"{fault['msg'].replace('Input should', 'must')}, not {given!r:.60}."
        path = ".".join(repr(part).strip("'") for part in place)
        sentences.append(f"{path}: {cause}" if path else cause)
    return sentences


def _fields_at(model: type[BaseModel], path: Sequence[int | str]) -> list[str]:
    """The fields of the model that a path of field names leads to."""
    for name in path:
        field = model.model_fields.get(str(name))
        kinds = (field.annotation, *get_args(field.annotation)) if field else ()
        inner = [k for k in kinds if isinstance(k, type(BaseModel))]
        if not inner:
            return []
        model = inner[0]
    return list(model.model_fields)


def lower_name(value: Any) -> Any:
    """Text or an enum's name in lower case, so that torchrec's enums work with no import."""
    if isinstance(value, Enum):
        value = value.name
    return value.strip().lower() if isinstance(value, str) else value


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` without an import: an instance exists only if its module is loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def respelt_optimizer(value: Any) -> Any:
    """Our name for an optimizer that is spelt otherwise, such as `EXACT_SGD`. Else `value`."""
    folded = str(value).lower().replace("_", "").replace("-", "").removeprefix("exact")
    return next((name for name in OPTIMIZERS if name.replace("_", "") == folded), value)


def one_or_many(value: Any) -> Any:
    """Wraps a single value in a tuple, and sorts a set. None and other collections pass."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)  # A set's order differs between processes.
    return value if value is None or _is_collection(value) else (value,)


def _is_collection(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str)


def _dtype_name(value: Any) -> Any:
    name = str(lower_name(value)).removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(name, name)


def _device_name(name: str) -> str:
    if name == "gpu":
        raise ValueError("'gpu' is not PyTorch's name for a device. Did you mean 'cuda'?")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name):
        raise ValueError(f"must be PyTorch's name, such as cuda, cpu or npu, not {name!r:.60}.")
    return name


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {value}.")
    return value


ByName = BeforeValidator(lower_name)
OneOrMany = BeforeValidator(one_or_many)
NoBool = BeforeValidator(_no_bool)
DTypeName = Annotated[DType, BeforeValidator(_dtype_name)]
DeviceName = Annotated[str, AfterValidator(_device_name), ByName]
Count = Annotated[int, Field(gt=0, le=10**12), NoBool]
PerSample = Annotated[float, Field(ge=0, le=10**6), NoBool]
WeightTypeName = Annotated[WeightType, BeforeValidator(_dtype_name)]
