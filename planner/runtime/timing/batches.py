"""The ids that each collection gets in a timed step: generated, or taken from a user's batch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import isclose
from typing import Any, NamedTuple

import torch
from torchrec import KeyedJaggedTensor

from constraints.errors import InputError, some_of
from planner.problem.problem import Problem
from planner.runtime.meta_model import pooling_factors
from planner.runtime.reading.batches import lookups_in


class _Feature(NamedTuple):
    rows: int
    pooling_factor: float


def features_of(problem: Problem) -> dict[str, dict[str, _Feature]]:
    """Each feature's number of rows and pooling factor, by module path and feature name."""
    found: dict[str, dict[str, _Feature]] = defaultdict(dict)
    for entry in problem.entries:
        features = found[entry.table.module]
        for name, factor in pooling_factors(entry).items():
            # The ids of a feature that tables share must suit the shortest.
            own = _Feature(entry.table.num_embeddings, factor)
            features[name] = min(own, features.get(name, own))
    return found


def unplanned_features(problem: Problem, batches: Sequence[Any]) -> list[str]:
    """The features whose pooling factor in the batches is far from the planned one."""
    ids, samples = Counter[str](), Counter[str]()
    for batch in batches:
        jagged = getattr(batch, "sparse_features", batch)
        if isinstance(jagged, KeyedJaggedTensor) and not jagged.variable_stride_per_key():
            ids.update(dict(zip(jagged.keys(), jagged.length_per_key(), strict=True)))
            samples.update(dict.fromkeys(jagged.keys(), jagged.stride()))
    planned = {name: factor for e in problem.entries for name, factor in pooling_factors(e).items()}
    return [
        name
        for name, factor in planned.items()
        if samples[name] and not isclose(ids[name] / samples[name], factor, rel_tol=0.4, abs_tol=1)
    ]


class Feeder:
    """Gives a `KeyedJaggedTensor` for each module path of the problem."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._batch_size = problem.batch_size
        self._random = torch.Generator().manual_seed(seed)
        self._features = features_of(problem)
        self._weighted = {e.table.module for e in problem.entries if e.table.is_weighted}

    def generated(self) -> dict[str, Any]:
        """Draw a new random batch. A repeated one would find its rows in the processor's cache."""
        return {path: self._generated(path) for path in self._features}

    def taken_from(self, batch: Any) -> dict[str, Any]:
        ids = getattr(batch, "sparse_features", batch)
        if not isinstance(ids, KeyedJaggedTensor):
            raise InputError(
                f"batches holds a {type(batch).__name__}. Give KeyedJaggedTensors or torchrec "
                "batches, or give the model that takes these."
            )
        wanted = dict.fromkeys(name for names in self._features.values() for name in names)
        if missing := [name for name in wanted if name not in ids.keys()]:  # noqa: SIM118
            raise InputError(
                f"batches lack the features {some_of(missing)}, and have {some_of(ids.keys())}. "
                "Give the tables their feature_names."
            )
        if self._weighted and ids.weights_or_none() is None:
            raise InputError("batches have no weights, and some tables are weighted. Add them.")
        self._check_ids(ids)
        return {path: self._selected(path, ids) for path in self._features}

    def _check_ids(self, jagged: Any) -> None:
        """Refuse ids outside their table. FBGEMM reads row 0 for those, which looks too fast."""
        for name, ids, *_ in lookups_in(jagged, "A batch"):
            for own in self._features.values():
                if name in own and len(stray := ids[(ids < 0) | (ids >= own[name].rows)]):
                    raise InputError(
                        f"A batch has the id {stray[0]} for the feature {name!r}, whose table has "
                        f"rows 0 to {own[name].rows - 1}. Hash the ids as training does, or "
                        "correct num_embeddings."
                    )

    def _generated(self, path: str) -> Any:
        features, random = self._features[path], self._random
        factors = torch.tensor([feature.pooling_factor for feature in features.values()])[:, None]
        # Rounded up or down at random, so that the mean is the pooling factor.
        chance = torch.rand((len(features), self._batch_size), generator=random)
        lengths = factors.floor().int() + (chance < factors.frac())
        ids = [
            torch.randint(feature.rows, (count,), generator=random)
            for feature, count in zip(features.values(), lengths.sum(1).tolist(), strict=True)
        ]
        values = torch.cat(ids)
        weights = torch.rand(len(values), generator=random) if path in self._weighted else None
        return KeyedJaggedTensor(list(features), values, weights, lengths.flatten())

    def _selected(self, path: str, ids: Any) -> Any:
        names: Sequence[str] = list(self._features[path])
        own = ids.permute([ids.keys().index(name) for name in names])
        return KeyedJaggedTensor(
            names,
            own.values(),
            own.weights() if path in self._weighted else None,
            own.lengths(),
            # Features with batch sizes of their own need both, and permuting drops the second.
            stride_per_key_per_rank=own.stride_per_key_per_rank() or None,
            inverse_indices=ids.inverse_indices_or_none(),
        )
