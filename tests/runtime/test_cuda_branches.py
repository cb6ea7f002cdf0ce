"""The branches that only a GPU job takes, on a stand-in: nothing here proves a CUDA kernel.

torch's fake process group plays rank 3 of 8, `torch.cuda` is mocked, and each call ends where its
first tensor would be made on the GPU.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import Topology

from planner import CpSatPlanner, InputError, PlanningWarning, Table, calibrate, plan
from planner.runtime.timing.group import TimedGroup
from support.jobs import GIB, QUICK, gpu, sized
from support.models import Model

TABLES = [Table("a", 1000, 64, pooling_factors=1)]
RULES = {"a": "row_wise:fused"}


class ReachedGpuError(BaseException):
    pass


@pytest.fixture
def job(monkeypatch):
    """Its `events` are the GPUs made current and the collectives, in order."""
    job = SimpleNamespace(events=[], gpus=8, total=79 * GIB, free=78 * GIB, broadcast=[])

    def gather(into, mine, group=None):
        job.events.append("collective")
        into[:] = [
            mine.replace("3", str(r)) if str(mine).startswith("rank:") else mine for r in range(8)
        ]

    def broadcast(values, src, group=None):
        job.events.append("collective")
        values[:] = job.broadcast

    def build(self, *_, device, plan, **__):
        raise ReachedGpuError(device, placements_in(plan))

    def current():
        return next((int(e[5:]) for e in reversed(job.events) if e.startswith("cuda:")), 0)

    for name, value in {"RANK": 3, "LOCAL_RANK": 3, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 8}.items():
        monkeypatch.setenv(name, str(value))
    dist.init_process_group("fake", rank=3, world_size=8, store=FakeStore())
    for name, stand_in in {
        "cuda.is_available": lambda: True,
        "cuda.device_count": lambda: job.gpus,
        "cuda.current_device": current,
        "cuda.set_device": lambda device: job.events.append(str(device)),
        "cuda.mem_get_info": lambda device: (job.free, job.total),
        "cuda.memory_reserved": lambda device: 0,
        "cuda.memory_allocated": lambda device: 0,
        "cuda.reset_peak_memory_stats": lambda device: None,
        # As after init_process_group() with no backend named.
        "distributed.get_backend": lambda group=None: "undefined",
        "distributed.get_backend_config": lambda group=None: "cpu:gloo,cuda:nccl",
        "distributed.all_gather_object": gather,
        "distributed.broadcast_object_list": broadcast,
    }.items():
        monkeypatch.setattr(f"torch.{name}", stand_in)
    monkeypatch.setattr(DistributedModelParallel, "__init__", build)
    yield job
    dist.destroy_process_group()


def placements_in(sharding_plan):
    (module,) = sharding_plan.plan.values()
    return [
        str(shard.placement) for table in module.values() for shard in table.sharding_spec.shards
    ]


def planned(tables=TABLES, hardware="a100-80gb", **arguments):
    rules = {"*": "row_wise:fused"}
    return plan(tables, hardware, world_size=8, constraints=rules, options=QUICK, **arguments)


def reached(call, *arguments, **options):
    with pytest.raises(ReachedGpuError) as raised:
        call(*arguments, **options)
    return raised.value.args


def test_plan_makes_the_ranks_gpu_current_before_its_collective(job):
    result = planned()
    job.broadcast = [result._result]
    assert planned(process_group=dist.group.WORLD) == result
    assert job.events == ["cuda:3", "collective"]


def test_collective_plan_does_too_and_places_shards_on_gpus(job):
    job.broadcast = [planned(Model(TABLES))._result]
    found = CpSatPlanner(Topology(8, "cuda"), constraints=RULES).collective_plan(Model(TABLES))
    assert job.events[:2] == ["cuda:3", "collective"]
    assert placements_in(found) == [f"rank:{rank}/cuda:{rank}" for rank in range(8)]


def test_shard_builds_on_the_ranks_own_gpu_with_no_backend_named(job):
    device, places = reached(planned().shard, Model(TABLES))
    assert job.events[0] == "cuda:3"
    assert (device, places[3]) == (torch.device("cuda:3"), "rank:3/cuda:3")


def test_a_rank_that_sees_one_gpu_uses_index_0(job):
    job.gpus, result = 1, planned()
    assert reached(result.shard, Model(TABLES))[1][3] == "rank:3/cuda:0"
    assert placements_in(result.to_torchrec(Model(TABLES)))[3] == "rank:3/cuda:0"


def test_a_gpu_that_the_user_made_current_stays_so(job):
    torch.cuda.set_device(torch.device("cuda:6"))
    assert reached(planned().shard, Model(TABLES))[0] == torch.device("cuda:6")


def test_a_stray_context_on_gpu_0_does_not_draw_the_rank_there(job, monkeypatch):
    """One batch from a DataLoader that pins memory makes one."""
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda gpu: gpu == 0, raising=False)
    assert reached(planned().shard, Model(TABLES))[0] == torch.device("cuda:3")
    assert reached(planned().shard, Model(TABLES), device="cuda:0")[0] == torch.device("cuda:0")


def test_a_gpu_that_does_not_exist_is_refused(job):
    with pytest.raises(InputError, match="cannot use 'cuda:9': it sees 8"):
        planned().shard(Model(TABLES), device="cuda:9")


@pytest.mark.parametrize(
    ("total", "free", "message"),
    [
        (39, 39, "and a reserve of .* smaller than the planned one"),
        (79, 40, "smaller than the planned one, or shared"),
    ],
)
def test_shard_checks_the_real_card_without_waiving_the_reserve(job, total, free, message):
    tables = [sized("a", 8 * 38, pooling_factors=1)]
    result = planned(tables)
    assert reached(result.shard, Model(tables))
    job.total, job.free = total * GIB, free * GIB
    with pytest.raises(InputError, match=message):
        result.shard(Model(tables))


def test_a_smaller_card_that_still_holds_the_plan_warns_if_the_reserve_shrinks(job):
    tables = [sized("a", 8 * 32, pooling_factors=1)]
    job.total = job.free = 40 * GIB
    with pytest.warns(PlanningWarning, match="of the planned reserve"):
        reached(planned(tables).shard, Model(tables))


def test_shard_checks_the_real_host(job, monkeypatch):
    tables = [sized("a", 100, pooling_factors=1)]
    rules = {"a": "row_wise:fused_uvm"}
    result = plan(tables, gpu(80), world_size=8, constraints=rules, options=QUICK)
    monkeypatch.setattr("planner.verify.real_memory.host_bytes", lambda: (110 * GIB, 110 * GIB))
    with pytest.raises(InputError, match=r"This host has 110\.00 GiB.*left after the reserve"):
        result.shard(Model(tables))


def test_measure_takes_the_gpu_and_counts_memory_as_the_plan_does(job):
    """Large batches make the buffers most of the memory."""
    tables = [Table(f"t{index}", 10**6, 128, pooling_factors=60) for index in range(4)]
    result = planned(tables, batch_size=2**20, reserve=0)
    assert 40 < result.ranks.device_bytes.max() / GIB < 78
    assert reached(result.measure)[0] == torch.device("cuda:3")
    assert job.events[0] == "cuda:3"


def test_calibrate_times_the_ranks_own_gpu(job, monkeypatch):
    def time_a_collective(self, *_):
        raise ReachedGpuError(self.device)

    monkeypatch.setattr(TimedGroup, "collective_ms", time_a_collective)
    job.broadcast = [None]
    assert reached(calibrate, "a100-80gb") == (torch.device("cuda:3"),)
    assert job.events[0] == "cuda:3"


def test_rehearse_builds_its_copy_on_the_gpu(job, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_rng_state", lambda device: None)
    monkeypatch.setattr("torch.cuda.set_rng_state", lambda state, device: None)
    assert reached(planned().rehearse)[0] == torch.device("cuda:3")
