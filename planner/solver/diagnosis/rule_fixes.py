"""Remedies that change rules, `use` or tables. Each is offered once it has given a plan."""

from collections.abc import Iterator, Sequence
from typing import Any

from constraints.errors import Fix, some_of
from constraints.use import allowed_by, spelt_out
from constraints.vocabulary import KERNEL, Pair
from planner.problem.problem import Problem
from planner.solver.diagnosis.restrictions import Restriction, Restrictions
from planner.solver.diagnosis.trials import Trials

_STEP_WORK = 0.2
_MOST_DROPPED_ALONE = 4
# Tried in this order, the likeliest to be wanted first. The first of each that works is offered.
_KERNELS = sorted(
    KERNEL, key=lambda k: (not KERNEL[k].fused, KERNEL[k].offloaded, not KERNEL[k].cached)
)
_TYPES = ("row_wise", "column_wise", "table_wise", "data_parallel", "table_row_wise", "grid_shard")
_WIDTH_STEP = 4


def rule_fixes(
    restrictions: Restrictions, conflicting: Sequence[Restriction], trials: Trials
) -> Iterator[Fix]:
    trials.allow(_STEP_WORK)
    drops = list(_drops(restrictions, conflicting, trials))
    for dropped in drops:
        yield Fix(
            _dropping(restrictions, dropped), restrictions.rewritten(dict.fromkeys(dropped))[1]
        )
    # Two rules may each leave out what would help, so the clash is also widened as a whole.
    targets = [*drops, list(dict.fromkeys([*conflicting, *(drops[0] if drops else ())]))]
    offered = None
    for noun, names in (("kernel", _KERNELS), ("type", _TYPES)):
        trials.allow(_STEP_WORK)
        # The dense kernel and data_parallel can be one change under two names.
        fix = _widening(restrictions, targets, noun, names, trials)
        if fix and fix.arguments != offered:
            offered = fix.arguments
            yield fix
    trials.allow(_STEP_WORK)
    yield from _padding(restrictions.problem, trials)


def _drops(
    restrictions: Restrictions, conflicting: Sequence[Restriction], trials: Trials
) -> Iterator[list[Restriction]]:
    def without(dropped: Sequence[Restriction]) -> Problem:
        return restrictions.rewritten(dict.fromkeys(dropped))[0]

    found = False
    for restriction in conflicting[:_MOST_DROPPED_ALONE]:
        if not trials.exhausted and trials.works(without([restriction])):
            found = True
            yield [restriction]
    everything = list(dict.fromkeys([*conflicting, *restrictions.all]))
    if found or not conflicting or len(everything) == 1 or trials.evident(without(everything)):
        return
    # There are several clashes, or one that no single rule ends.
    trials.allow(_STEP_WORK)
    fewest = trials.fewest(everything, lambda dropped: not trials.evident(without(dropped)))
    trials.allow(_STEP_WORK)
    if fewest and trials.works(without(fewest)):
        yield fewest
    elif trials.works(without(everything)):
        yield trials.fewest(everything, lambda dropped: trials.works(without(dropped)))


def _dropping(restrictions: Restrictions, dropped: Sequence[Restriction]) -> str:
    rules = [restriction for restriction in dropped if restriction.key is not None]
    steps = ["set use to '*'"] if len(rules) < len(dropped) else []
    if rules:
        fields = dict.fromkeys(name for restriction in rules for name in restriction.fields)
        part = "" if all(map(restrictions.is_whole_rule, rules)) else f"{', '.join(fields)} from "
        steps.insert(0, f"drop {part}{restrictions.name(rules)}")
    text = " and ".join(steps)
    return f"{text[0].upper()}{text[1:]}."


def _widening(
    restrictions: Restrictions,
    targets: Sequence[Sequence[Restriction]],
    noun: str,
    names: Sequence[str],
    trials: Trials,
) -> Fix | None:
    supported = restrictions.problem.cluster.supported_pairs()
    tried = set()
    for name in names:
        for target in targets if any(name in pair for pair in supported) else ():
            changes = {d: wider for d in target if (wider := _widened(d, name, supported))}
            if not changes or (name, *changes) in tried or trials.exhausted:
                continue
            tried.add((name, *changes))
            problem, arguments = restrictions.rewritten(changes)
            if trials.works(problem):
                return Fix(
                    f"Allow the {noun} {name} in {restrictions.name(list(changes))}.", arguments
                )
    return None


def _widened(
    restriction: Restriction, name: str, supported: Sequence[Pair]
) -> dict[str, Any] | None:
    """The restriction's fields with one more kernel or type. None if that changes nothing."""
    if restriction.key is None:
        used = allowed_by(restriction.fields["pairs"])
        side = 0 if name in _KERNELS else 1
        others = {pair[side] for pair in used} | {"dense"}
        if others == {"dense"}:
            others.add("fused")
        added = [p for p in supported if name in p and p[side] in others and p not in used]
        return {**restriction.fields, "pairs": spelt_out([*used, *added])} if added else None
    added_to = {"compute_kernels" if name in _KERNELS else "sharding_types": name}
    if name == "data_parallel":
        added_to["compute_kernels"] = "dense"
    return {
        field: (*restriction.fields[field], new)
        for field, new in added_to.items()
        if new not in restriction.fields.get(field, [new])
    } or None


def _padding(problem: Problem, trials: Trials) -> Iterator[Fix]:
    odd = [entry.label for entry in problem.entries if entry.table.embedding_dim % _WIDTH_STEP]
    widths = (-(-e.table.embedding_dim // _WIDTH_STEP) * _WIDTH_STEP for e in problem.entries)
    entries = tuple(
        entry.model_copy(update={"table": entry.table.model_copy(update={"embedding_dim": width})})
        for entry, width in zip(problem.entries, widths, strict=True)
    )
    if odd and trials.works(problem.model_copy(update={"entries": entries})):
        yield Fix(f"Pad the embedding_dim of {some_of(odd)} to a multiple of {_WIDTH_STEP}.")
