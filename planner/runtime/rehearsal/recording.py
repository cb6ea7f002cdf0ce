"""Trains a sharded model of nothing but tables on random batches, and records what it computes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from planner.problem.problem import Entry, Problem
from planner.runtime.initialising.weights import local_shards
from planner.runtime.meta_model import pooling_factors
from planner.runtime.rehearsal.unsharded import Bags, Floats, Lookup, Shard, Trace
from planner.runtime.timing.batches import features_of


class Recorder:
    """Takes training steps on a sharded model, and records each table's lookups and shards.

    `problem` must name the tables as the model does. Every rank must call each method.
    """

    def __init__(
        self, problem: Problem, sharded: Any, optimizer: Any, rank: int, device: torch.device
    ) -> None:
        self._problem, self._sharded, self._optimizer = problem, sharded, optimizer
        self._device, self._random = device, np.random.default_rng([rank, 1])
        # gloo cannot reduce row shards over batches whose sizes differ by rank.
        self._sizes = np.random.default_rng([0 if device.type == "cpu" else rank, 2])
        self._features = features_of(problem)
        self._collections: dict[str, list[Entry]] = defaultdict(list)
        for entry in problem.entries:
            self._collections[entry.table.module].append(entry)
        self._steps: dict[str, list[list[Lookup]]] = defaultdict(list)
        self._first_shards = self._copied_shards()

    def load(self, weights: Sequence[torch.Tensor]) -> None:
        """Overwrite this rank's shards from `weights`, which has each table whole."""
        with torch.no_grad():
            for whole, shards in zip(weights, self._shards(), strict=True):
                for top, left, held in shards:
                    held.copy_(whole[top : top + held.shape[0], left : left + held.shape[1]])

    def step(self) -> None:
        bags = {path: self._bags(path) for path in self._collections}
        # All are started before any is awaited, as in a model.
        started = {
            path: self._sharded.module.get_submodule(path)(self._batch(path, own))
            for path, own in bags.items()
        }
        outputs, gradients = [], []
        for path, entries in self._collections.items():
            found = started[path].wait()
            sequence = entries[0].table.sequence
            found = (
                {key: one.values() for key, one in found.items()} if sequence else found.to_dict()
            )
            keys = get_embedding_names_by_table([entry.table for entry in entries])
            for entry, own_keys in zip(entries, keys, strict=True):
                lookups = []
                for feature, key in zip(entry.table.feature_names, own_keys, strict=True):
                    output = found[key]
                    gradient = self._gradient(entry, output)
                    lookups.append(Lookup(bags[path][feature], _array(output), _array(gradient)))
                    if output.requires_grad:
                        outputs.append(output)
                        gradients.append(gradient.to(output.device))
                self._steps[entry.table.name].append(lookups)
        if outputs:
            # Gradients that do not depend on the outputs keep one table's error out of the others.
            torch.autograd.backward(outputs, gradients)
            self._optimizer.step()
            self._optimizer.zero_grad()

    def traces(self) -> list[Trace]:
        shards = zip(self._problem.entries, self._first_shards, self._copied_shards(), strict=True)
        return [Trace(self._steps[entry.table.name], first, last) for entry, first, last in shards]

    def _copied_shards(self) -> list[list[Shard]]:
        return [[(top, left, _array(held)) for top, left, held in own] for own in self._shards()]

    def _shards(self) -> list[list[tuple[int, int, torch.Tensor]]]:
        """This rank's shards of each table, from `state_dict()`, which also flushes the caches."""
        state = self._sharded.state_dict()
        if self._device.type == "cuda":
            # The host reads UVM weights directly, and would not wait for the GPU.
            torch.cuda.synchronize(self._device)
        found = []
        for table in (entry.table for entry in self._problem.entries):
            kind = "embeddings" if table.sequence else "embedding_bags"
            weight = state[f"{table.module}.{kind}.{table.name}.weight"]
            found.append([(top, left, held) for held, top, left in local_shards(weight)])
        return found

    def _bags(self, path: str) -> dict[str, Bags]:
        """Draw a collection's bags by feature, with lengths from 0 to twice the pooling factor."""
        random, samples = self._random, self._problem.batch_size
        weighted, found = self._collections[path][0].table.is_weighted, {}
        for name, (rows, factor) in self._features[path].items():
            count, of_samples = samples, np.arange(samples)
            if self._problem.has_variable_batch:
                count = int(self._sizes.integers(samples // 2, samples + 1))
                of_samples = random.permutation(samples) % count
            lengths = random.integers(round(2 * factor) + 1, size=count)
            ids = random.integers(rows, size=lengths.sum())
            weights = random.uniform(0.5, 1.5, len(ids)) if weighted else np.ones(len(ids))
            found[name] = Bags(lengths, ids, weights.astype(np.float32), of_samples)
        return found

    def _batch(self, path: str, bags: dict[str, Bags]) -> Any:
        lengths, ids, weights, of_samples = (
            torch.from_numpy(np.concatenate(parts)) for parts in zip(*bags.values(), strict=True)
        )
        variable: dict[str, Any] = {
            "stride_per_key_per_rank": [[len(one.lengths)] for one in bags.values()],
            "inverse_indices": (list(bags), of_samples.view(len(bags), -1)),
        }
        return KeyedJaggedTensor(
            list(bags),
            ids,
            weights if self._collections[path][0].table.is_weighted else None,
            lengths.int(),
            **(variable if self._problem.has_variable_batch else {}),
        ).to(self._device)

    def _gradient(self, entry: Entry, output: torch.Tensor) -> torch.Tensor:
        """Draw a random gradient for an output.

        It is scaled so that a row's gradient, summed over its ids and averaged over ranks, is near
        1.
        """
        table, world = entry.table, self._problem.cluster.world_size
        factors = list(pooling_factors(entry).values())
        uses = world * self._problem.batch_size * sum(factors) / table.num_embeddings
        size = world / max(1, uses) ** 0.5 * (np.mean(factors) if table.pooling == "mean" else 1)
        # Columns differ in size, so that an optimizer that sees only some of them shows.
        sizes = size * np.linspace(0.5, 2, output.shape[-1])
        return torch.from_numpy(self._random.uniform(-sizes, sizes, output.shape)).to(output.dtype)


def _array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()
