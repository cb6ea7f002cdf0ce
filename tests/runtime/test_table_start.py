"""After `shard()`, a table from the meta device starts as its `init_fn` makes the whole table."""

import warnings
from contextlib import suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from planner import InputError, Plan, PlanningWarning, Rule, Table
from planner.runtime.initialising.init_trace import traced_fills
from support import initialisers
from support.initialisers import EXACT, RANDOM, give_init_fns, with_padding_row
from support.jobs import placed, quick_plan
from support.models import Model, whole_state
from support.ranks import run_on_ranks

SHAPE = (301, 64)
PLACES = {"column_wise": [0, 1], "row_wise": [0, 1], "data_parallel": [0, 1], "table_wise": [1]}
TABLES = [Table(kind, *SHAPE, pooling_factors=1, module="ebc") for kind in PLACES]


def one_of_each_type():
    rules = {kind: Rule(kind, min_partition=32) for kind in PLACES}
    result = quick_plan(TABLES, "cpu", constraints=rules)._result
    placements = tuple(placed(table, table.name, PLACES[table.name]) for table in TABLES)
    return Plan(result.model_copy(update={"placements": placements}))


def started(result, init_fn):
    """The whole tables by their type, and an unsharded one. Every rank has the same seed."""
    model = Model(TABLES)
    config, *_ = give_init_fns(model, [init_fn] * len(TABLES))
    own, state = config.init_fn, whole_state(result.shard(model))
    assert config.init_fn is own
    unsharded = nn.EmbeddingBag(*SHAPE).weight
    own(unsharded)
    return {kind: state[f"ebc.embedding_bags.{kind}.weight"] for kind in PLACES}, unsharded.detach()


def assert_no_twins(table):
    assert (table.unique(dim=0).shape, table.unique(dim=1).shape) == (SHAPE, SHAPE)


def assert_starts_like_unsharded(result, init_fn):
    tables, unsharded = started(result, init_fn)
    for kind, table in tables.items():
        if init_fn in EXACT:
            assert torch.equal(table, unsharded), (init_fn, kind)
            continue
        assert table.std() == pytest.approx(float(unsharded.std()), rel=0.03), (init_fn, kind)
        assert table.any(dim=1).tolist() == unsharded.any(dim=1).tolist(), (init_fn, kind)
        assert_no_twins(table)
    assert len({table.sum().item() for table in tables.values()}) == (1 if init_fn in EXACT else 4)


VECTORS = initialisers.trained_vectors(SHAPE)
ARRAY = VECTORS.numpy()


def assigning_loaded_vectors(weight):
    weight.data = VECTORS


def assigning_an_array(weight):
    weight.data = torch.from_numpy(ARRAY)


def catching_everything(weight):
    with suppress(BaseException):
        weight.data.copy_(VECTORS)


def failing(weight):
    raise FileNotFoundError("vectors.npy")


def start_in_every_way(result):
    """Returns the warnings of tables for which no host has room."""
    # Blocks end inside the shards.
    mock.patch("planner.runtime.initialising.init_shards._BLOCK_ELEMENTS", 7 * SHAPE[1]).start()
    mock.patch("planner.runtime.initialising.table_start._BLOCK_ELEMENTS", 40 * SHAPE[1]).start()
    for init_fn in (*EXACT, *RANDOM):
        assert_starts_like_unsharded(result, init_fn)
    for init_fn in (assigning_loaded_vectors, assigning_an_array, catching_everything):
        tables, _ = started(result, init_fn)
        assert all(torch.equal(table, VECTORS) for table in tables.values()), init_fn
    with pytest.raises(InputError, match=r"init_fn of 'ebc.column_wise' failed.*vectors.npy"):
        started(result, failing)

    # From here on the tables count as large, and the first rank's host is full.
    mock.patch("planner.runtime.initialising.table_start._MOST_DEVICE_ELEMENTS", 0).start()
    room = mock.patch("planner.runtime.initialising.table_start.host_bytes").start()
    room.return_value = (2**30, 2**30 * dist.get_rank())
    for init_fn in (initialisers.copying, initialisers.with_unit_rows):
        assert_starts_like_unsharded(result, init_fn)
    room.return_value = (2**30, 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PlanningWarning)
        assert_starts_like_unsharded(result, nn.init.xavier_uniform_)
        assert_starts_like_unsharded(result, initialisers.from_numpy)
    return [str(one.message) for one in caught if one.category is PlanningWarning]


@pytest.mark.slow
def test_every_type_starts_as_the_unsharded_table_under_every_kind_of_init_fn():
    (warning,), none = run_on_ranks(start_in_every_way, one_of_each_type())
    assert "No host has room to make 'ebc.column_wise', 'ebc.row_wise' whole" in warning
    assert none == []


@pytest.mark.parametrize("init_fn", [nn.init.kaiming_uniform_, nn.init.zeros_, with_padding_row])
def test_an_elementwise_init_fn_needs_no_whole_table(init_fn):
    with torch.random.fork_rng([]):
        fills = traced_fills(init_fn, 10**12, 128, torch.float32)
    assert fills[0].rows == range(10**12)


@pytest.mark.parametrize(
    "init_fn",
    [lambda weight: weight.data.apply_(abs), lambda weight: weight.untyped_storage().fill_(0)],
)
def test_an_init_fn_that_writes_straight_to_memory_gets_the_whole_table(init_fn):
    with torch.random.fork_rng([]):
        assert traced_fills(init_fn, *SHAPE, torch.float32) is None
