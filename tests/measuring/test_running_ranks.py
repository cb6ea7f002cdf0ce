"""Calibrating and measuring on two gloo ranks that already run. No speed is asserted."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from planner import InputError, Table, load_profile
from planner.measuring.calibrating import calibration_run, probes
from planner.runtime.timing.group import TimedGroup
from support.command import shardplan
from support.jobs import quick_plan
from support.ranks import run_on_ranks

pytestmark = pytest.mark.slow

TABLES = [Table("user", 4000, 16, pooling_factors=3), Table("item", 300, 8)]
RULES = {"user": "row_wise", "item": "data_parallel"}
# Enough for every sharding type.
MODELS = 5


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        configs = [
            EmbeddingBagConfig(t.num_embeddings, t.embedding_dim, t.name, feature_names=[t.name])
            for t in TABLES
        ]
        self.sparse, self.dense = EmbeddingBagCollection(configs), torch.nn.Linear(24, 1)

    def forward(self, ids):
        return self.dense(self.sparse(ids).values()).sum()


def batch(keys=("item", "user"), size=8):
    count = len(keys) * size
    return KeyedJaggedTensor(list(keys), torch.arange(count), None, torch.ones(count, dtype=int))


def deduplicated():
    """Two users and four items stand for eight samples. No table takes the weights."""
    keys, samples = ["user", "item"], torch.arange(8)
    return KeyedJaggedTensor(
        keys,
        torch.arange(6),
        torch.ones(6),
        torch.ones(6, dtype=int),
        stride_per_key_per_rank=[[2], [4]],
        inverse_indices=(keys, torch.stack([samples % 2, samples % 4])),
    )


def refusal(call):
    with pytest.raises(InputError) as caught:
        call()
    return str(caught.value)


def everything(folder):
    calibration_run._TURNS, calibration_run._WARM_UP_STEPS, calibration_run._LEAST_STEPS = 1, 1, 4
    probes.ONE_ROUND = MODELS
    probes.SCALES["cpu"] = probes.Scale(32, 2, 1e6, 1e5, 1e4, 1e6, 1e5, 2**16)
    found = {
        "calibrate": shardplan(f"calibrate --hardware cpu --seconds 0.1 -o {folder}/here.yaml")
    }
    assert found["calibrate"].code == 0, found["calibrate"].err
    dist.barrier()
    settings = {"batch_size": 8, "optimizer": "adagrad", "constraints": RULES}
    result = quick_plan(TABLES, folder / "here.yaml", **settings)
    result.to_json(saved := folder / f"{dist.get_rank()}.json")
    torch.save([batch(size=4), batch(size=4)], ids := folder / f"{dist.get_rank()}.pt")
    found["given"] = shardplan(f"measure {saved} --steps 3 --batches {ids}")
    found["no batches"] = shardplan(f"measure {saved} --batches {saved}")

    model = Model()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    found["whole"] = result.measure(model, [batch()], steps=4)
    found["untouched"] = all(torch.equal(w, before[name]) for name, w in model.state_dict().items())
    own = batch(["item"] if dist.get_rank() else ["item", "user"])
    found["lacking"] = refusal(lambda: result.measure(batches=[own]))
    own = batch(size=8 - dist.get_rank())
    found["uneven"] = refusal(lambda: result.measure(batches=[own]))
    whole_tables = quick_plan(TABLES, "cpu", 2, batch_size=8, use="table_wise")
    found["uneven, whole tables"] = whole_tables.measure(batches=[own], steps=3)
    found["sizes by feature"] = whole_tables.measure(batches=[deduplicated()], steps=3)
    found["other world"] = refusal(quick_plan(TABLES, "cpu", 4).measure)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def by_rank(folder):
    return run_on_ranks(everything, folder)


def test_the_first_rank_writes_a_profile_with_its_errors(by_rank, folder):
    first, second = (found["calibrate"] for found in by_rank)
    calibration = load_profile(folder / "here.yaml").calibration
    assert (first.code, second.code, second.out, second.err) == (0, 0, "", "")
    assert "shardplan: timing all_to_all" in first.err
    assert "too few to trust" in first.out
    assert calibration.device == "cpu"
    calibrated = quick_plan(TABLES, folder / "here.yaml", cost_model="auto")
    assert "calibration is rough" in calibrated.warnings[0]
    assert calibration.steps.error.points == 3 * MODELS
    assert calibration.steps.lookup_error.points > 3 * MODELS
    assert calibration.links[0].error.points == 4 * 5
    assert any(dict(calibration.steps.ns).values())


def test_the_command_takes_batches_from_a_file(by_rank):
    given = by_rank[0]["given"]
    assert "with given batches" in given.out
    assert "batches of 8, and some given had 4" in given.out
    assert "far from the planned ones for 'user'." in " ".join(given.out.split())
    assert by_rank[1]["given"] == (0, "", "")
    assert "not a list of KeyedJaggedTensors" in by_rank[0]["no batches"].err


def test_a_whole_model_is_measured_and_left_as_it_was(by_rank):
    first, second = (found["whole"] for found in by_rank)
    assert first.steps_ms == second.steps_ms
    assert len(first.steps_ms) == 4
    assert "include the dense model" in first._repr_html_()
    assert all(found["untouched"] for found in by_rank)
    ranks = first.ranks
    assert list(ranks.measured_table_bytes) == pytest.approx(ranks.estimated_table_bytes, rel=0.01)


def test_a_mistake_on_one_rank_is_raised_on_all(by_rank):
    for found in by_rank:
        assert "lack the features 'user'" in found["lacking"]
        assert "for 4 ranks, and 2 are running" in found["other world"]


def test_a_short_batch_on_one_rank_is_refused_only_where_gloo_cannot_take_it(by_rank):
    for found in by_rank:
        assert "'user': on CPUs, tables split by rows need one batch size" in found["uneven"]
        assert "some given had 7" in " ".join(found["uneven, whole tables"].warnings)


def test_features_may_have_batch_sizes_of_their_own(by_rank):
    assert len(by_rank[0]["sizes by feature"].steps_ms) == 3


def neighbours_by_boot_id(folder):
    rank = torch.distributed.get_rank()
    together = TimedGroup(None, "cpu").ranks_on_machine
    (folder / str(rank)).write_text(f"boot {rank}")
    with mock.patch("planner.runtime.ranks.devices._BOOT_ID", folder / str(rank)):
        return together, TimedGroup(None, "cpu").ranks_on_machine


def test_machines_that_share_a_name_are_not_taken_for_one(tmp_path):
    assert run_on_ranks(neighbours_by_boot_id, tmp_path) == [([0, 1], [0]), ([0, 1], [1])]
