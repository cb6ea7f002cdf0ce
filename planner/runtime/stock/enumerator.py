"""Reads what a torchrec enumerator knows of a job: its constraints, batch size and pipeline."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner.constants import BATCH_SIZE, POOLING_FACTOR
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import ShardEstimator

from constraints.errors import InputError, some_of
from constraints.matching import Matcher, as_rule, merged, qualified
from constraints.rule import Role, Rule, fields_set, fields_with, overlaid
from constraints.vocabulary import COLUMN_SPLIT_TYPES, Pipeline
from planner.runtime.stock.importing import Key
from planner.runtime.stock.stock_planner import PIPELINE_TYPES, quietly

# All that an estimator takes from its own constraints.
_TRAFFIC = ("num_poolings", "batch_sizes", "is_weighted")
# What an enumerator copies from a table's constraints to each of its options.
_COPIED = (*fields_with(Role.CARRIED), "feature_names", "key_value_params")


@dataclass
class Job:
    """The settings that the planner's arguments and its enumerator give together."""

    batch_size: int
    constraints: Any
    pipeline: Pipeline | None = None
    # What shardplan ignores of them, as phrases for a warning.
    ignored: list[str] = field(default_factory=list)

    def add_constraints(self, more: Mapping[str, Any] | None) -> None:
        """Merge `more` into the constraints. Where both set a field of one key, `more` wins."""
        if not more:
            return
        if not isinstance(self.constraints or {}, Mapping) or not isinstance(more, Mapping):
            raise InputError("constraints must map table names to rules, in an enumerator too.")
        joined = dict(self.constraints or {})
        for key, given in more.items():
            if joined.setdefault(key, given) != given:
                new = as_rule(given)
                joined[key] = overlaid(as_rule(joined[key]), dict.fromkeys(fields_set(new), new))
        self.constraints = joined


def read_enumerator(
    enumerator: Any,
    batch_size: int | None,
    constraints: Any,
    topology: Any,
    module: nn.Module,
    sharders: Sequence[Any],
    tables: Sequence[Key],
    inference: bool,
) -> Job:
    """Merge the enumerator's settings with the planner's own `batch_size` and `constraints`."""
    job = Job(BATCH_SIZE if batch_size is None else batch_size, constraints)
    if enumerator is None:
        return job
    _read_batch_size(job, getattr(enumerator, "_batch_size", None), stated=batch_size is not None)
    # In torchrec the planner's constraints only size the reserve, so the enumerator's win.
    job.add_constraints(getattr(enumerator, "_constraints", None))
    for estimator in getattr(enumerator, "_estimators", ()):
        _read_estimator(job, estimator)
        if getattr(estimator, "_is_inference", False) and not inference:
            job.ignored.append("is_inference (the plan has room for training)")
    if type(enumerator) is not EmbeddingEnumerator:
        _read_options(job, enumerator, topology, module, sharders, tables)
    if constraints and (overruled := list(_overruled(constraints, job.constraints, tables))):
        job.ignored.append(f"constraints that the enumerator overrules ({some_of(overruled)})")
    return job


def _overruled(given: Any, final: Any, tables: Sequence[Key]) -> Iterator[str]:
    """Yield "<field> of <table>" for each `given` constraint that the `final` ones break.

    Allowing fewer types or kernels, or a larger `min_partition`, does not break one.
    """
    matcher = Matcher(tables)

    def rules(constraints: Any) -> Iterator[Rule]:
        known = {key: rule for key, rule in constraints.items() if matcher.finds(key)}
        return map(merged, matcher.sources(matcher.read(known)))

    if not isinstance(given, Mapping) or given == final:
        return
    for key, old, new in zip(tables, rules(given), rules(final), strict=True):
        for name, value in fields_set(old).items():
            now = getattr(new, name)
            if name in ("sharding_types", "compute_kernels"):
                obeys = bool(now) and set(now) <= set(value)
            else:
                obeys = now >= value if name == "min_partition" else now == value
            if not obeys:
                yield f"{name} of {qualified(*key)}"


def _read_batch_size(job: Job, size: int | None, stated: bool) -> None:
    """Give the job the enumerator's batch size, or the larger if the planner `stated` one too.

    torchrec's default size is ignored, since an enumerator that was given none holds that.
    """
    if size is None or size in (BATCH_SIZE, job.batch_size):
        return
    if stated and isinstance(job.batch_size, int):
        job.ignored.append(f"the smaller of two batch sizes ({min(size, job.batch_size)})")
        size = max(size, job.batch_size)
    job.batch_size = size


def _read_estimator(job: Job, estimator: Any) -> None:
    kind = type(estimator)
    if not kind.__module__.startswith("torchrec."):
        job.ignored.append(f"the estimates of {kind.__name__}")
    for pipeline, theirs in PIPELINE_TYPES.items():
        if getattr(estimator, "_pipeline_type", None) is theirs:
            job.pipeline = pipeline
    traffic = {
        name: {key: value for key in _TRAFFIC if (value := getattr(given, key, None))}
        for name, given in (getattr(estimator, "_constraints", None) or {}).items()
        if given != (job.constraints or {}).get(name)
    }
    job.add_constraints({name: one for name, one in traffic.items() if one})


def _read_options(
    job: Job,
    enumerator: Any,
    topology: Any,
    module: nn.Module,
    sharders: Sequence[Any],
    tables: Sequence[Key],
) -> None:
    """Infer a custom enumerator's constraints from its options, and add them to the job.

    Wherever it keeps them, they show in how its options differ from the stock enumerator's.
    """
    name = type(enumerator).__name__
    try:
        with quietly():
            own = _options_by_table(enumerator, module, sharders)
            plain = EmbeddingEnumerator(topology, job.batch_size, estimator=_NoEstimator())
            usual = _options_by_table(plain, module, sharders)
    except Exception as error:  # It is the user's code.
        failure = f"{type(error).__name__}: {error}"
        if hidden := list(_constraint_holders(enumerator)):
            raise InputError(
                f"The enumerator, a {name}, holds constraints in {some_of(hidden)}, which cannot "
                f"be read, as it fails to list its options ({failure}). Pass them as constraints=."
            ) from error
        job.ignored.append(f"the options of {name}, which it fails to list ({failure})")
        return
    if left_out := [qualified(*key) for key in tables if key not in own]:
        job.ignored.append(f"that {name} has no option for {some_of(left_out)}")
    rules, widened = {}, []
    for key in (key for key in tables if key in own):
        label, offered = qualified(*key), _pairs(usual.get(key, ()))
        rules[label] = fields = _fields_of(label, own[key], usual.get(key, ()))
        admitted = {
            (kind, kernel)
            for kind, kernel in offered
            if kind in fields.get("sharding_types", [kind])
            and kernel in fields.get("compute_kernels", [kernel])
        }
        if admitted - _pairs(own[key]):
            widened.append(label)
    if widened:
        job.ignored.append(f"which kernel {name} pairs with which type for {some_of(widened)}")
    rules = {label: ParameterConstraints(**fields) for label, fields in rules.items() if fields}
    job.add_constraints(rules)
    job.ignored.append(f"the search of {name}, beyond the types, kernels and settings it offers")


def _fields_of(label: str, options: Sequence[Any], usual: Sequence[Any]) -> dict[str, Any]:
    """The constraints that turn the usual options of a table into these."""
    first = options[0]
    if any(getattr(option, "use_dynamicemb", False) for option in options):
        raise InputError(
            f"The enumerator makes {label!r} a dynamic embedding table, which shardplan cannot "
            "plan. Keep your planner for this model."
        )
    fields = {name: value for name in _COPIED if (value := getattr(first, name, None)) is not None}
    if list(first.input_lengths) != [POOLING_FACTOR]:
        fields["pooling_factors"] = list(first.input_lengths)
    pairs, offered = _pairs(options), _pairs(usual)
    types, kernels = ({pair[side] for pair in pairs} for side in (0, 1))
    # Name types only if the enumerator changed them, since naming a type also opts in to it.
    if types != {kind for kind, _ in offered}:
        fields["sharding_types"] = sorted(types)
    if kernels != {kernel for kind, kernel in offered if kind in types}:
        fields["compute_kernels"] = sorted(kernels)
    widths = _widths(options)
    if len(widths) == 1 and ("sharding_types" in fields or widths != _widths(usual)):
        fields["min_partition"] = widths.pop()
    return fields


def _options_by_table(
    enumerator: Any, module: nn.Module, sharders: Sequence[Any]
) -> dict[Key, list[Any]]:
    found = defaultdict(list)
    for option in enumerator.enumerate(module=module, sharders=list(sharders)):
        found[option.path, option.name].append(option)
    return dict(found)


def _pairs(options: Sequence[Any]) -> set[tuple[str, str]]:
    return {(option.sharding_type, option.compute_kernel) for option in options}


def _widths(options: Sequence[Any]) -> set[int]:
    return {one.shards[0].size[1] for one in options if one.sharding_type in COLUMN_SPLIT_TYPES}


def _constraint_holders(enumerator: Any) -> Iterator[str]:
    for name, value in getattr(enumerator, "__dict__", {}).items():
        held = value.values() if isinstance(value, Mapping) else [value]
        if name != "_constraints" and any(isinstance(one, ParameterConstraints) for one in held):
            yield name


class _NoEstimator(ShardEstimator):
    def __init__(self) -> None:
        pass

    def estimate(self, *arguments: Any, **named: Any) -> None:
        """Do nothing: the stock enumerator's options are only compared, and need no estimates."""
