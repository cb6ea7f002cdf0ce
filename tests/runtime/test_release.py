"""What the installed torchrec is promised to do. `make test-releases` tries each older one."""

import importlib
import pkgutil
from importlib.metadata import version

import pytest
import torch.distributed as dist

import planner
from planner import PlanningError, Table, plan
from support.jobs import QUICK, choices
from support.models import Model, assert_trains_like_unsharded
from support.ranks import run_on_ranks

RELEASE = tuple(map(int, version("torchrec").split(".")[:2]))
TABLES = [Table("user", 900, 64), Table("item", 500, 16), Table("city", 40, 8)]
RULES = {"user": "column_wise", "item": "row_wise", "city": "data_parallel"}
CHOSEN = {"user": "column_wise:fused", "item": "row_wise:fused", "city": "data_parallel:dense"}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def between(first, last=(99, 0)):
    return pytest.mark.skipif(not first <= RELEASE <= last, reason="for other torchrec releases")


def planned(hardware="a100-80gb"):
    model = Model(TABLES, optimizer="adagrad")
    return plan(model, hardware, world_size=2, constraints=RULES, options=QUICK)


@between((0, 0), (1, 0))
def test_a_release_before_1_1_gets_a_message():
    with pytest.raises(PlanningError, match=r"needs torchrec 1\.1 or later"):
        planned()


@between((1, 1))
def test_every_module_imports():
    modules = pkgutil.walk_packages(planner.__path__, "planner.")
    names = [module.name for module in modules if module.name != "planner.__main__"]
    assert len([importlib.import_module(name) for name in names]) > 100


@between((1, 1))
def test_torchrecs_planner_follows_the_exported_constraints():
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

    result = planned()
    assert choices(result) == CHOSEN
    for details in (False, True):
        constraints = result.to_parameter_constraints(details=details)
        stock = EmbeddingShardingPlanner(Topology(2, "cuda"), constraints=constraints)
        theirs = stock.plan(Model(TABLES), [EmbeddingBagCollectionSharder()]).plan["ebc"]
        assert {n: f"{t.sharding_type}:{t.compute_kernel}" for n, t in theirs.items()} == CHOSEN


@between((1, 1))
def test_a_model_is_planned_for_an_npu():
    result = plan(Model(TABLES, optimizer="adagrad"), "ascend-910b", world_size=2, options=QUICK)
    assert (
        len({tuple(one.sharding_types) for one in result.to_parameter_constraints().values()}) == 1
    )


@between((1, 1))
def test_the_swap_audits_and_compares():
    from torchrec.distributed.planner import Topology
    from torchrec.distributed.planner.enumerators import EmbeddingEnumerator

    topology, model = Topology(2, "cuda"), Model(TABLES, optimizer="adagrad")
    job = {"constraints": RULES, "batch_size": 64}
    swapped = planner.CpSatPlanner(topology, enumerator=EmbeddingEnumerator(topology, 64), **job)
    audited = planner.Plan.from_torchrec(swapped.plan(model), model, topology, **job)
    assert (choices(audited), audited.faults) == (CHOSEN, [])
    assert choices(swapped.result.compare_with_torchrec().theirs) == CHOSEN


def train(result):
    assert_trains_like_unsharded(result, TABLES, "adagrad")
    return dist.get_rank()


@between((1, 5))
@pytest.mark.slow
def test_a_plan_trains():
    assert run_on_ranks(train, planned("cpu")) == [0, 1]


def refusal_of_sharding(result):
    with pytest.raises(PlanningError) as caught:
        result.shard(Model(TABLES))
    return str(caught.value)


@between((1, 1), (1, 4))
def test_sharding_before_1_5_gets_a_message():
    assert "needs torchrec 1.5" in run_on_ranks(refusal_of_sharding, planned("cpu"))[0]


@between((1, 9))
def test_the_swap_serves_torchrecs_planner_executor():
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner.executor import DefaultPlannerExecutor
    from torchrec.distributed.planner.provider import DefaultPlannerProvider
    from torchrec.distributed.planner.types import PlannerSessionContext, ShardingPlanRequest

    made = []

    class Provider(DefaultPlannerProvider):
        def build_planner(self, sku, *, topology, storage_reservation, ctx):
            job = {"storage_reservation": storage_reservation, "options": QUICK}
            made.append(planner.CpSatPlanner(topology, ctx.request.batch_size, **job))
            return made[-1]

    def run(tables):
        sharders, job = [EmbeddingBagCollectionSharder()], {"capture_search_space": True}
        request = ShardingPlanRequest(Model(tables), sharders, 2, 2, 512, hbm_gb=16, **job)
        context = PlannerSessionContext(request=request, results={})
        return DefaultPlannerExecutor(Provider()).run("H100", context)

    found, result = run(TABLES), made[0].result
    assert [one.fqn for one in found.sharding_options] == [f"ebc.{t.name}" for t in TABLES]
    assert found.estimated_max_hbm_bytes == result.ranks.device_bytes.max()
    assert 0 < found.critical_path_ms <= result.step_ms
    assert run([Table("vast", 10**11, 64)]).planner_error_type.name == "INSUFFICIENT_STORAGE"
