"""torchrec's own plan beside ours."""

import json

import pytest
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.proposers import GreedyProposer

from planner import InputError, Plan, Rule, Table, plan
from planner.report.wording import width_of
from planner.runtime.meta_model import stand_in_for
from planner.runtime.stock.stock_planner import run_stock_planner
from support.jobs import GIB, QUICK, choices, gpu, quick_plan, sized
from support.models import Model
from support.skewed import SORTED, statistics_of


@pytest.mark.parametrize("with_model", [False, True])
def test_theirs_is_the_plan_that_a_user_of_torchrec_gets(with_model):
    model = Model([sized("a", 9, 256), sized("b", 3, 128), Table("c", 9, 64)], optimizer="adagrad")
    topology = Topology(4, "cuda", hbm_cap=9 * GIB, local_world_size=2, inter_host_bw=1e7)
    rules = {"a": ParameterConstraints(pooling_factors=[30], min_partition=64)}
    job = {"batch_size": 256, "constraints": rules}
    planner = EmbeddingShardingPlanner(topology, proposer=GreedyProposer(), **job)
    direct = planner.plan(model, [EmbeddingBagCollectionSharder()])
    ours = Plan.from_json(plan(model, topology, options=QUICK, **job).to_json())
    both = ours.compare_with_torchrec(model if with_model else None, proposer=GreedyProposer())
    assert both.theirs.shards.equals(Plan.from_torchrec(direct, model, topology, **job).shards)
    assert both.ours == ours
    assert both.diff.step_change_ms == ours.step_ms - both.theirs.step_ms < 0
    assert both.our_seconds > 0 < both.their_seconds
    assert both.notes == ["torchrec searched by its own formulas. Both plans are priced by ours."]
    assert "shorter with shardplan" in both._repr_html_()
    assert max(map(width_of, str(both).splitlines())) <= 100
    assert json.loads(json.dumps(both.to_dict(), allow_nan=False)) == both.to_dict()


def test_no_plan_from_torchrec_is_a_result():
    tables = [sized(f"t{index}", gib) for index, gib in enumerate((3, 3, 2, 2, 2))]
    both = quick_plan(tables, gpu(6.5), constraints={"*": "tw:fused"}).compare_with_torchrec()
    assert (both.theirs, both.diff, both.to_dict()["theirs"]["step_ms"]) == (None, None, None)
    assert "PlannerError" in both.failure
    assert "no plan was found" in str(both)


def test_the_reserve_and_use_are_passed_on():
    for reserve, kernel in ((0, "fused"), (0.5, "fused_uvm")):
        ours = quick_plan([sized("a", 10)], gpu(16), reserve=reserve, use=["tw:fused|fused_uvm"])
        assert choices(ours.compare_with_torchrec().theirs) == {"a": f"table_wise:{kernel}"}


def test_a_policy_and_skew_that_only_our_side_had_are_stated():
    tables = [Table("a", 1000, 64)]
    ours = quick_plan(tables, policy="headroom", statistics=statistics_of(tables, SORTED))
    text = str(ours.compare_with_torchrec())
    assert "shardplan's policy: headroom, within the allowed 5% slowdown" in text
    assert "torchrec searched without the skew of the ids." in text


def test_what_torchrec_cannot_be_told_is_noted_and_counts_as_a_fault():
    tables = [Table(name, 1000, 64) for name in "ab"]
    ours = quick_plan(tables, constraints={"*": Rule("tw:fused", together="x")})
    both = ours.compare_with_torchrec()
    assert both.notes == ["torchrec takes no ranks, together or apart: 'a', 'b'."]
    assert both.theirs.faults == ["'a', 'b' must lie together on one device."]
    assert "FAULTY: it breaks a rule" in str(both)
    again = both.theirs.compare_with_torchrec()
    assert again.ours.fingerprint == ours.fingerprint


def test_a_sound_plan_below_our_bound_is_put_down_to_a_choice_that_we_hold_back():
    tables = [Table("a", 10**6, 256, pooling_factors=2)]
    ours = quick_plan(tables, optimizer="rowwise_adagrad")
    both = ours.compare_with_torchrec()
    assert both.theirs.step_ms < ours.lower_bound_ms
    assert "that the bound leaves out" in " ".join(str(both).split())
    assert "column_wise" in choices(both.theirs)["a"]


def test_torchrec_is_told_the_pipeline():
    tables, rules = [Table("a", 1000, 64, pooling_factors=10**6)], {"a": "tw:fused"}
    # One batch of ids takes 7.6 GiB. Only our plan is made with room for three.
    for pipeline, fits in (("base", True), ("prefetch", False)):
        ours = quick_plan(tables, gpu(80), constraints=rules, pipeline=pipeline)
        problem = ours._result.problem
        small = problem.cluster.model_copy(update={"device_memory": (16 * GIB,)})
        model, keys = stand_in_for(problem)
        smaller = problem.model_copy(update={"cluster": small})
        attempt = run_stock_planner(
            smaller, model, keys, [EmbeddingBagCollectionSharder()], 60, None
        )
        assert (attempt.failure is None) == fits


def test_any_tables_get_a_stand_in():
    tables = [
        Table("a.<b>", 1000, 64, pooling_factors=[1, 9], dtype="fp16"),
        Table("keys", 1000, 64, is_weighted=True),
        Table("t", 1000, 32, sequence=True, module="x"),
        Table("t", 1000, 16, sequence=True, module="y"),
    ]
    rules = {"*": "tw:fused", "y.t": "rw:fused"}
    ours = quick_plan(tables, constraints=rules, optimizer="lamb")
    both = ours.compare_with_torchrec()
    assert both.theirs.tables.drop(columns="ranks").equals(ours.tables.drop(columns="ranks"))
    assert "a.<b>" not in both.theirs._repr_html_()


def test_a_model_that_hides_its_optimizer_from_torchrec_is_noted():
    model = Model([sized("a", 10)])
    both = quick_plan(model, gpu(16), 1, optimizer="adam").compare_with_torchrec(model)
    assert "only if it is applied in the backward pass" in both.notes[0]
    assert "short" in both.theirs.faults[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"timeout_seconds": 0}, "above 0"),
        ({"proposer": "greedy"}, "torchrec Proposer"),
        ({"model": Model([Table("other", 9, 8)])}, "does not match the plan"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        quick_plan([Table("a", 9, 8)]).compare_with_torchrec(**arguments)
