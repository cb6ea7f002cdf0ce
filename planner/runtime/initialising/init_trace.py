"""Finds out whether an `init_fn` fills a table element by element, without allocating the table.

Most do, Kaiming's and Xavier's among them: they read the table's shape, and then call `normal_` or
`uniform_`. Those calls, with the numbers that the whole shape gave, can be repeated on any rows.
"""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

InitFn = Callable[[torch.Tensor], Any]

_OVERWRITING = ("fill_", "normal_", "uniform_", "zero_", "bernoulli_", "exponential_")
_ELEMENTWISE = (*_OVERWRITING, "add_", "sub_", "mul_", "div_", "clamp_", "erfinv_", "abs_", "fmod_")
# What torch calls to turn a Python number into a tensor.
_WRAPPING = ("lift_fresh", "scalar_tensor")
_CPU = torch.device("cpu")
_UNUSUAL_SEED = 0x5EED_0F_7AB1E


class Fill(NamedTuple):
    """One in-place operation on some whole rows of a table. It can be pickled."""

    rows: range
    apply: InitFn


def traced_fills(init_fn: InitFn, rows: int, columns: int, dtype: torch.dtype) -> list[Fill] | None:
    """The operations that make the table as `init_fn` would, or None if it needs the real table.

    It reseeds torch's generator.
    """
    everything = range(rows)
    if _is_truncated_normal(init_fn):
        return [Fill(everything, init_fn)]
    # An unsharded table is standard normal before its init_fn runs.
    tracer = _Tracer(everything, Fill(everything, methodcaller("normal_")))
    torch.default_generator.manual_seed(_UNUSUAL_SEED)
    try:
        table = _StandIn(everything, (rows, columns), dtype)
        with torch.no_grad(), tracer:
            init_fn(table)
    except (Exception, _NeedsValuesError):
        # If it is the function that is at fault, it fails again on the real table.
        return None
    # A function that sets a seed wants the very numbers that follow from it.
    return tracer.fills if tracer.complete and torch.initial_seed() == _UNUSUAL_SEED else None


def _is_truncated_normal(init_fn: InitFn) -> bool:
    """Whether `init_fn` is torch's `trunc_normal_`, with no generator of its own.

    That function ignores the shape, but cannot be traced: it redraws the values that it rejects.
    """
    if isinstance(init_fn, partial) and init_fn.keywords.get("generator") is None:
        init_fn = init_fn.func
    return init_fn is nn.init.trunc_normal_


class _NeedsValuesError(BaseException):
    """The traced function needs the real table.

    This is no `Exception`, so that a handler inside that function lets it through.
    """


class _StandIn(torch.Tensor):
    """Some rows of a table, with no storage. It is no meta tensor, which many functions skip."""

    rows: range
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, rows: range, shape: tuple[int, ...], dtype: torch.dtype) -> "_StandIn":
        made: _StandIn = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        made.rows = rows
        return made

    def __init__(self, *_: Any) -> None:
        pass

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """Copy the values in, since the tracer would not see torch's own assignment."""
        self.copy_(values)

    def _touch_memory(self, *_: Any, **__: Any) -> Any:
        """Stands for methods that bypass the tracer, and would crash. The tracer refuses this."""
        return self.clone()

    apply_ = map_ = map2_ = data_ptr = untyped_storage = _touch_memory

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise _NeedsValuesError


class _Tracer(TorchDispatchMode):
    def __init__(self, everything: range, first: Fill) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._everything, self.fills = everything, [first]
        # False once an operation was refused, even if the function has caught that.
        self.complete = True

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        complete, self.complete = self.complete, False
        result = self._traced(func, args, kwargs or {})
        self.complete = complete
        return result

    def _traced(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name in _WRAPPING:
            return func(*args, **kwargs)
        if not args or not isinstance(args[0], _StandIn):
            raise _NeedsValuesError
        table, *rest = args
        if name not in (*_ELEMENTWISE, "copy_"):
            return _view(table, name, rest)
        name = "fill_" if name == "copy_" else name
        named = {key: _number(value) for key, value in kwargs.items()}
        if name in _OVERWRITING and table.rows == self._everything:
            self.fills.clear()
        self.fills.append(Fill(table.rows, methodcaller(name, *map(_number, rest), **named)))
        return table


def _view(table: _StandIn, name: str, args: list[Any]) -> _StandIn:
    """Return the stand-in for a view of whole rows, such as a padding row. Refuses other views."""
    shape = tuple(table.shape)
    if name in ("detach", "alias"):
        return _StandIn(table.rows, shape, table.dtype)
    if name == "select" and len(shape) == 2 and args[0] == 0:
        row = table.rows[args[1]]
        return _StandIn(range(row, row + 1), shape[1:], table.dtype)
    if name == "slice" and len(args) == 3:
        dim, start, end = args
        if len(range(shape[dim])[start:end]) == shape[dim]:
            return _StandIn(table.rows, shape, table.dtype)
        if len(shape) == 2 and dim == 0:
            rows = table.rows[start:end]
            return _StandIn(rows, (len(rows), shape[1]), table.dtype)
    raise _NeedsValuesError


def _number(value: Any) -> Any:
    """Return an operation's argument as a plain number or None.

    Refuses tensors with dimensions, and generators, whose numbers depend on the order of the draws.
    """
    if type(value) is torch.Tensor and value.dim() == 0:
        return value.item()
    if value is None or isinstance(value, int | float):
        return value
    raise _NeedsValuesError
