"""Plans that torchrec made, imported and audited."""

import json
import subprocess
import sys

import pytest
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as by_hand
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.planners import to_sharding_plan
from torchrec.distributed.planner.types import CustomTopologyData
from torchrec.distributed.types import CacheParams, ShardingPlan

from planner import InputError, Plan, Table, plan
from planner.runtime.reading.fused_params import fused_optimizer
from support.jobs import GIB, QUICK, quick_plan, sized
from support.models import Model, assert_trains_like_unsharded
from support.modules import WrappedModel, all_sharders, table_in
from support.ranks import run_on_ranks

A, B = Table("a", 40, 16, module="m"), Table("b", 20, 16, module="m")
MIXED = [Table("a", 40, 16, module="m", pooling="mean"), B, Table("c", 20, 16, module="m")]


def only(kind, kernel=None, **fields):
    kernels = [kernel or ("dense" if kind == "data_parallel" else "fused")]
    return ParameterConstraints(sharding_types=[kind], compute_kernels=kernels, **fields)


def stock(tables, topology, constraints, sharder=None, optimizer=None):
    """torchrec's planner, and the audit of its plan."""
    model, sharders = (
        Model(tables, optimizer=optimizer),
        [sharder or EmbeddingBagCollectionSharder()],
    )
    job = {"batch_size": 64, "constraints": constraints}
    planner = EmbeddingShardingPlanner(topology, **job)
    theirs = planner.plan(model, sharders)
    return planner, Plan.from_torchrec(
        theirs, model, topology, sharders=sharders, cost_model="torchrec", **job
    )


def handmade(tables, **shardings):
    module = by_hand.construct_module_sharding_plan(
        Model(tables, optimizer="sgd").m, shardings, EmbeddingBagCollectionSharder(), 2, 2, "cpu"
    )
    return ShardingPlan({"m": module})


def audit(theirs, tables, **arguments):
    job = {"batch_size": 6, "world_size": 2, "optimizer": "sgd"} | arguments
    return Plan.from_torchrec(theirs, Model(tables), "cpu", **job)


@pytest.fixture(scope="module")
def faulty():
    """What torchrec's planner makes unasked of a long mean-pooled bag beside small tables."""
    return stock(MIXED, Topology(2, "cuda"), {"a": ParameterConstraints(pooling_factors=[200])})


@pytest.fixture(scope="module")
def uneven():
    memory = CustomTopologyData({"hbm_cap": [12 * GIB, 4 * GIB]}, 2)
    return stock([A], Topology(2, "cuda", custom_topology_data=memory), {"a": only("row_wise")})


def test_the_time_of_every_type_and_kernel_is_torchrecs_own_estimate():
    choices = [
        only("table_wise", pooling_factors=[7]),
        only("row_wise", pooling_factors=[30]),
        only("column_wise", min_partition=32),
        only("table_row_wise"),
        only("table_column_wise", min_partition=64),
        only("grid_shard", min_partition=64),
        only("data_parallel"),
        only("table_wise", "fused_uvm"),
        only("row_wise", "fused_uvm_caching", cache_params=CacheParams(load_factor=0.5)),
    ]
    tables = [Table(f"t{i}", 10_001 * (i + 1), 128) for i in range(len(choices))]
    rules = {table.name: choice for table, choice in zip(tables, choices, strict=True)}
    planner, audited = stock(
        tables, Topology(4, "cuda", local_world_size=2), rules, None, "adagrad"
    )
    ms, shards = [0.0] * 4, audited.shards
    for option in planner._best_plan:
        own = shards[shards.table == option.name]
        assert list(own["rank"]) == [shard.rank for shard in option.shards]
        assert list(own.total_ms) == pytest.approx([shard.perf.total for shard in option.shards])
        if option.compute_kernel == "fused":
            # torchrec counts the same weights and state, and fewer buffers.
            sizes = [shard.storage.hbm for shard in option.shards]
            assert all(own.device_bytes - own.buffer_bytes <= sizes)
            assert all(sizes <= own.device_bytes)
        for shard in option.shards:
            ms[shard.rank] += shard.perf.total
    assert audited.step_ms == pytest.approx(max(ms))
    assert (audited.faults, audited.lower_bound_ms, audited.status) == ([], 0, "feasible")
    assert "no faults found" in str(audited)


def test_optimizer_state_that_torchrec_misses_is_an_overflow():
    sharder = EmbeddingBagCollectionSharder({"optimizer": fused_optimizer("adam")})
    topology = Topology(1, "cuda", hbm_cap=16 * GIB)
    _, audited = stock([sized("a", 10)], topology, {"a": only("table_wise")}, sharder)
    assert [fault[:22] for fault in audited.faults] == ["Rank 0 needs 30.00 GiB"]
    assert "FAULTY: it overflows memory" in str(audited)


def test_uneven_row_blocks_are_priced_as_they_are_and_are_a_fault(uneven):
    audited = Plan.from_json(uneven[1].to_json())
    assert list(audited.shards.weight_bytes) == [30 * 64, 10 * 64]
    assert "wrong numbers" in audited.faults[0]
    assert "leave the plan with no faults" in " ".join(str(audited.explain("a")).split())


def outcomes_on_ranks(wrong, sound):
    found = []
    for audited, tables, theirs in wrong:

        def shard(model, theirs=theirs):
            weights = model.state_dict()
            sharded = DistributedModelParallel(model, plan=theirs)
            sharded.load_state_dict(weights)
            return sharded

        for how in (audited.shard, shard):
            try:
                assert_trains_like_unsharded(audited, tables, shard=how)
            except (InputError, AssertionError) as error:
                found.append(str(error))
    for audited in sound:
        assert_trains_like_unsharded(audited, [A, B])
    return found


@pytest.mark.slow
def test_on_real_ranks_the_faulty_plans_are_wrong_and_the_sound_ones_train(faulty, uneven):
    wrong = [
        (audited, tables, to_sharding_plan(planner._best_plan, Topology(2, "cpu")))
        for (planner, audited), tables in ((faulty, MIXED), (uneven, [A]))
    ]
    columns = by_hand.column_wise(size_per_rank=[4, 12])
    sound = [handmade([A, B], a=columns, b=by_hand.row_wise()) for _ in range(2)]
    backwards = sound[1].plan["m"]["a"]
    backwards.ranks.reverse()
    backwards.sharding_spec.shards.reverse()
    sound = [Plan.from_json(audit(theirs, [A, B]).to_json()) for theirs in sound]
    assert list(sound[0].shards["columns"]) == [4, 12, 16, 16]
    for found in run_on_ranks(outcomes_on_ranks, wrong, sound):
        assert len(found) == 4
        assert all("computes wrong numbers" in text for text in found[::2])
        assert all("not close" in text for text in found[1::2])


def test_every_view_says_that_it_is_faulty_and_every_way_to_run_it_refuses(faulty):
    # Not at the top, which every rank imports.
    from matplotlib.figure import Figure

    audited = faulty[1]
    assert "wrong outputs for 'm.b'" in audited.faults[0]
    sound = audited.explain("a", force="table_wise").forced
    assert sound.faults == []
    views = [audited, audited._repr_html_(), audited.explain("b"), audited.diff(sound)]
    assert all("FAULTY" in str(view) for view in views)
    assert "FAULTY" not in str(sound)
    assert "FAULTY" in audited.plot("time", ax=Figure().subplots()).get_title("right")
    assert "no bound" in str(audited)
    assert audited._summary()["faults"] == audited.faults
    for export in (audited.to_torchrec, audited.to_parameter_constraints):
        with pytest.raises(InputError, match="computes wrong numbers"):
            export()


@pytest.mark.slow
def test_a_faulty_plan_loads_without_torch_and_no_edit_hides_its_faults(faulty, tmp_path):
    path, audited = tmp_path / "plan.json", faulty[1]
    document = json.loads(audited.to_json(path))
    code = (
        f"import sys, planner; print(planner.Plan.from_json({str(path)!r}).explain('a'));"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "FAULTY" in done.stdout
    assert Plan.from_json(path) == audited
    edited = Plan.from_json(json.dumps(document | {"faults": [], "lower_bound_ms": 1}))
    assert (edited.faults, edited.lower_bound_ms) == (audited.faults, 0)
    with pytest.raises(InputError, match="wrong outputs"):
        Plan.from_json(json.dumps(document | {"imported": False}))
    document["placements"][1]["blocks"] = [[0, 19, 0, 16]] * len(document["placements"][1]["ranks"])
    with pytest.raises(InputError, match="do not cover"):
        Plan.from_json(json.dumps(document))


def test_an_imported_plan_is_kept_if_sound_and_mended_if_not(faulty, uneven):
    job = {"batch_size": 6, "world_size": 2, "optimizer": "sgd", "options": QUICK, "slowdown": 100}
    sound = audit(handmade([A, B], a=by_hand.table_wise(1), b=by_hand.table_wise(1)), [A, B])
    assert sound.diff(plan(Model([A, B]), "cpu", previous=sound, **job)).tables.empty
    halved = handmade([A], a=by_hand.row_wise())
    halved.plan["m"]["a"].sharding_spec.shards.reverse()
    for old, tables in ((faulty[1], MIXED), (uneven[1], [A]), (audit(halved, [A]), [A])):
        assert old.faults
        mended = plan(Model(tables), "h100", previous=old, **job)
        assert len(old.diff(mended).tables) == 1
        assert old.diff(mended).moved_bytes < old.tables.weight_bytes.sum()


def test_a_broken_rule_is_a_fault_and_the_plans_own_cache_counts():
    theirs = handmade([A], a=by_hand.table_wise(0, compute_kernel="fused"))
    (fault,) = audit(theirs, [A], constraints={"a": "column_wise"}).faults
    assert "its rule does not allow this sharding type" in fault
    model, job = Model([sized("a", 1)]), {"batch_size": 6, "world_size": 1}
    rule = {"compute_kernels": "fused_uvm_caching", "cache_params": {"load_factor": 0.5}}
    ours = quick_plan(model, constraints={"a": rule}, cost_model="auto", **job)
    audited = Plan.from_torchrec(ours.to_torchrec(), model, "a100-80gb", **job)
    assert audited.shards.equals(ours.shards)
    assert list(audited.rules.field) == ["cache_params"]


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_our_own_plan_for_wrapped_modules_comes_back_unchanged():
    model = WrappedModel([table_in(module) for module in ("positions", "hashed", "tower")])
    job = {"batch_size": 6, "world_size": 4, "local_world_size": 2, "sharders": all_sharders()}
    ours = plan(model, "h100", options=QUICK, **job)
    audited = Plan.from_torchrec(ours.to_torchrec(), model, "h100", **job)
    assert (audited.fingerprint, audited.faults) == (ours.fingerprint, [])
    with pytest.raises(InputError, match="Pass the model"):
        ours.compare_with_torchrec()
    assert ours.compare_with_torchrec(model).theirs.tables.shape == ours.tables.shape


def changed(**fields):
    def change(theirs):
        vars(theirs.plan["m"]["a"]).update(fields)

    return change


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (changed(compute_kernel="key_value"), {}, "'m.a': shardplan cannot price 'key_value'"),
        (changed(ranks=[0]), {}, "ranks are not those of its sharding_spec"),
        (changed(sharding_spec=None), {}, "must list shards"),
        (changed(), {"world_size": 1}, "uses rank 1, and world_size is 1"),
        (lambda theirs: theirs.plan["m"].pop("a"), {}, "leaves it out"),
        (lambda theirs: theirs.plan.update(mm=theirs.plan["m"]), {}, "Did you mean 'm.a'"),
        (lambda theirs: theirs.plan.update(m=3), {}, "must map table names"),
    ],
)
def test_what_cannot_be_priced_is_named(change, arguments, message):
    theirs = handmade([A], a=by_hand.table_wise(1))
    change(theirs)
    with pytest.raises(InputError, match=message):
        audit(theirs, [A], **arguments)


def test_other_things_than_a_plan_and_its_model_are_refused():
    theirs = handmade([A], a=by_hand.table_wise(1))
    with pytest.raises(InputError, match="takes a ShardingPlan, not a dict"):
        audit(theirs.plan, [A])
    with pytest.raises(InputError, match="do not cover its 20 x 16 weights"):
        audit(theirs, [Table("a", 20, 16, module="m")])
    with pytest.raises(InputError, match="model must be the nn"):
        Plan.from_torchrec(theirs, [A], "cpu", batch_size=6)
