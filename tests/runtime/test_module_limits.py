"""What is refused for wrapped collections really goes wrong, and their memory is counted."""

import pytest
import torch
from torch import nn
from torchrec import JaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.planner import Topology
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from planner import CpSatPlanner, InfeasibleError, InputError, Plan, PlanningError, plan
from planner.runtime.applying import shard as sharding
from planner.runtime.applying.sharding_plan import build
from support.jobs import GIB, QUICK, choices, placed, problem_for, quick_plan, unverified
from support.module_training import assert_trains_like_unsharded
from support.modules import WrappedModel, all_sharders, managed, processed, table_in
from support.ranks import run_on_ranks

ALL, FIRST_HOST, SECOND_HOST = (0, 1, 2, 3), (0, 1), (2, 3)
WRONG = "not close"
pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")

# The tables with their placements on two hosts, how shard() refuses them, and how torchrec fails.
HAZARDS = [
    ([(table_in("decay"), "row_wise", ALL)], "no pre_process_input", WRONG),
    (
        [(table_in("positions"), "row_wise", ALL), (table_in("plain"), "table_wise", [0])],
        "overwrite the batch's weights",
        WRONG,
    ),
    ([(table_in("sorted", is_weighted=True), "row_wise", ALL)], "drops the weights", WRONG),
    ([(table_in("sorted"), "table_wise", [0])], "only row_wise", "Only ROW_WISE"),
    (
        [
            (table_in("towers", "a"), "table_row_wise", SECOND_HOST),
            (table_in("towers", "b"), "table_row_wise", FIRST_HOST),
        ],
        "host",
        WRONG,
    ),
    (
        [
            (table_in("towers", "a", feature_names="f"), "table_row_wise", FIRST_HOST),
            (table_in("towers", "b", feature_names="f"), "table_row_wise", FIRST_HOST),
            (table_in("towers", "c", feature_names="g"), "table_row_wise", SECOND_HOST),
            (table_in("towers", "d", feature_names="g"), "table_row_wise", SECOND_HOST),
        ],
        "share the feature 'f'",
        "keys must be unique",
    ),
    ([(table_in("tower"), "row_wise", ALL)], "a tower supports only", "AssertionError"),
]


def outcome_of(call, *arguments, **named):
    try:
        call(*arguments, **named)
    except (AssertionError, PlanningError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return "nothing went wrong"


def refuse_and_fail():
    outcomes = []
    for layout, _, _ in HAZARDS:
        tables = [table for table, _, _ in layout]
        problem = problem_for(tables, "cpu", 4, 2)
        result = Plan(unverified(problem, [placed(*item) for item in layout]), all_sharders())
        refusal = outcome_of(result.shard, WrappedModel(tables))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sharding, "bind", lambda unchecked, *_: unchecked)
            outcomes.append((refusal, outcome_of(assert_trains_like_unsharded, result, tables)))
    return outcomes


@pytest.mark.slow
def test_shard_refuses_what_torchrec_gets_wrong():
    outcomes = run_on_ranks(refuse_and_fail, world=4, local=2)[0]
    for (_, refusal, failure), (refused, failed) in zip(HAZARDS, outcomes, strict=True):
        assert refused.startswith("InputError")
        assert refusal in refused
        assert failure in failed


def test_a_plan_warns_of_what_torchrec_cannot_do_on_a_cpu():
    model = WrappedModel([table_in("tower"), table_in("hashed")], "cpu")
    result = quick_plan(model, "cpu", sharders=all_sharders())
    assert "tower sharders crash on a CPU" in " ".join(result.warnings)
    assert "only in eval mode" in " ".join(result.warnings)
    with pytest.raises(RuntimeError, match="readonly"):
        model(model.batch(0, 0))


def shard_a_tower_with_torchrec_alone(result):
    model, sharding_plan = WrappedModel([table_in("tower")]), build(result._result, "cpu")
    return outcome_of(DistributedModelParallel, model, plan=sharding_plan, sharders=all_sharders())


def load_a_towers_own_state(result):
    sharded = result.shard(WrappedModel([table_in("tower")]))
    return sharded.load_state_dict(sharded.state_dict(), strict=False).unexpected_keys


@pytest.mark.slow
def test_torchrec_cannot_shard_a_tower_on_a_cpu_or_load_its_state():
    result = quick_plan(WrappedModel([table_in("tower")]), "cpu", sharders=all_sharders())
    assert "device_ids" in run_on_ranks(shard_a_tower_with_torchrec_alone, result)[0]
    assert "interaction.linear.bias" in run_on_ranks(load_a_towers_own_state, result)[0]


class Squared(PositionWeightedModule):
    def forward(self, ids):
        found = super().forward(ids)
        found._weights = found.weights() * ids.lengths().repeat_interleave(ids.lengths())
        return found


def changed(tables, change):
    model = WrappedModel(tables)
    change(model)
    return model


def uneven_buckets(rows, device):
    return HashZchManagedCollisionModule(rows, device, 2, output_segments=[0, 10, rows])


TWO_TOWERS = [table_in("towers", "a"), table_in("towers", "b")]


@pytest.mark.parametrize(
    ("build_model", "world", "message"),
    [
        (lambda: WrappedModel([table_in("sorted", rows=5)]), 4, "'sorted.a'.*Give it 8 rows"),
        (lambda: WrappedModel([table_in("sorted", rows=10**6)]), 2048, "at most 1024 ranks"),
        (lambda: WrappedModel([table_in("hashed")]), 3, "'hashed.a'.*a multiple of 3"),
        (lambda: managed([table_in("m")], "meta", uneven_buckets), 2, "unequal size"),
        (
            lambda: WrappedModel([table_in("sorted", n, feature_names="f") for n in "ab"]),
            2,
            "'sorted'.*share the feature 'f'",
        ),
        (
            lambda: processed([table_in("decay")], "meta", lambda f: {f[0]: nn.Identity()}),
            2,
            "without parameters",
        ),
        (
            lambda: changed([table_in("tower")], lambda m: m.tower.requires_grad_(False)),
            2,
            "'tower'.*without trainable parameters",
        ),
        (
            lambda: changed(
                TWO_TOWERS, lambda m: m.add_module("x", m.towers.towers[1].interaction)
            ),
            2,
            "'towers'.*Untie them",
        ),
        (
            lambda: WrappedModel([*TWO_TOWERS, table_in("towers", "a")]),
            2,
            "'towers'.*'a' in two towers",
        ),
        (
            lambda: changed(
                [table_in("tower"), table_in("decay")],
                lambda m: m.tower.add_module("embedding", m.decay),
            ),
            2,
            "'tower'.*holds a FeatureProcessed",
        ),
    ],
)
def test_a_module_that_no_plan_can_run_is_refused_with_a_remedy(build_model, world, message):
    with pytest.raises(InputError, match=message):
        quick_plan(build_model(), world_size=world, sharders=all_sharders())


def test_a_processor_with_a_forward_of_its_own_gets_no_row_shards():
    model = processed([table_in("decay")], "meta", lambda features: {features[0]: Squared(4)})
    with pytest.raises(InfeasibleError, match="no pre_process_input"):
        quick_plan(model, constraints={"a": "row_wise"})


def test_a_wrapper_needs_its_sharder_but_a_tower_goes_without():
    sharders = [EmbeddingBagCollectionSharder()]
    with pytest.raises(
        InputError, match=r"'sorted'.*ManagedCollisionEmbeddingBagCollectionSharder"
    ):
        quick_plan(WrappedModel([table_in("sorted")]), sharders=sharders)
    for given in (sharders, None):
        result = quick_plan(WrappedModel([table_in("tower")]), sharders=given)
        assert list(result.tables.module) == ["tower.embedding"]


class OnlyColumns(FeatureProcessedEmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type):
        return ["column_wise"]


def test_a_wrappers_sharder_limits_its_own_tables_alone():
    model = WrappedModel([table_in("positions", "a"), table_in("plain", "b")])
    sharders = [EmbeddingBagCollectionSharder(), OnlyColumns()]
    result = quick_plan(model, sharders=sharders, constraints={"b": "row_wise"})
    assert choices(result) == {"a": "column_wise:fused", "b": "row_wise:fused"}
    with pytest.raises(InputError, match="Pass it again"):
        Plan.from_json(result.to_json()).to_torchrec(model)


def held_by_remappers(result, tables):
    sharded = result.shard(WrappedModel(tables))
    ids = torch.arange(1000)
    held = {}
    for table in tables:
        managers = getattr(sharded.module, table.module)._managed_collision_collection
        remapper = managers._managed_collision_modules[table.name]
        remapper.profile({"a": JaggedTensor(ids, lengths=torch.ones_like(ids))})
        tensors = [*nn.ModuleList([remapper]).buffers(), *remapper.parameters()]
        tensors += [getattr(remapper, "_history_accumulator", ids[:0])]
        held[table.module] = sum(tensor.nbytes for tensor in tensors)
    return held


@pytest.mark.slow
def test_a_managed_tables_map_and_history_are_counted_with_its_shards():
    tables = [table_in("sorted", rows=10**5), table_in("hashed", rows=10**5)]
    result = quick_plan(WrappedModel(tables), batch_size=1000)
    bare = quick_plan(tables, batch_size=1000, constraints={"*": "row_wise"})
    counted = (result.shards.device_bytes - bare.shards.device_bytes).groupby(result.shards.module)
    held = run_on_ranks(held_by_remappers, result, tables)[0]
    # What does not grow with the table is in the dense reserve.
    for module, size in counted.max().items():
        assert 0 <= held[module] - size < 9000


@pytest.mark.filterwarnings("ignore:.*meta device")
def test_both_entry_points_reserve_interactions_and_no_sharded_map():
    model, topology = WrappedModel([table_in("tower")]), Topology(2, "cuda", hbm_cap=16 * GIB)

    def reserves():
        planner = CpSatPlanner(topology, options=QUICK)
        planner.plan(model, all_sharders())
        results = (planner.result, plan(model, topology, sharders=all_sharders(), options=QUICK))
        (reserve,) = {result.ranks.reserved_device_bytes.max() for result in results}
        return reserve

    small = reserves()
    model.tower.interaction.more = nn.Linear(1000, 1000, bias=False, device="meta")
    assert reserves() == small + 6 * 4 * 10**6
    model.managed = WrappedModel([table_in("sorted", "b", 10**7)]).sorted
    assert reserves() < small + 6 * 4 * 10**6 + 10**5
