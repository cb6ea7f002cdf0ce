import pytest

from planner import InputError, SolveOptions, Table, plan
from support.jobs import GIB, gpu, quick_plan

TABLE = Table("t", 1000, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tables": []}, "no tables"),
        ({"tables": [TABLE, TABLE]}, "'t' appears twice"),
        ({"tables": {"t": TABLE}}, "cannot be a dict"),
        ({"tables": [("t", 1, 4)]}, "no Table"),
        ({"tables": "nowhere.csv"}, "Cannot read 'nowhere.csv'"),
        ({"hardware": "a100-80g"}, "Did you mean 'a100-80gb'"),
        ({"hardware": ["h100", "h100", "h100"]}, "lists 3 hosts"),
        ({"hardware": ["h100", "cpu"]}, "mixes CPUs and GPUs"),
        ({"world_size": None}, "Give world_size"),
        ({"world_size": 0}, "world_size must be"),
        ({"world_size": 10**9}, "from 1 to 16384"),
        ({"world_size": 6, "local_world_size": 4}, "not a multiple"),
        ({"batch_size": -1}, "batch_size"),
        ({"batch_size": True}, "batch_size"),
        ({"optimizer": "adagard"}, "Did you mean 'adagrad'"),
        ({"reserve": 15}, "reserve must be"),
        ({"reserve": "12Gb"}, "reserve must be"),
        ({"constraints": ["row_wise"]}, "must map table names"),
        ({"options": {"gap": 0}}, "must be a SolveOptions"),
        ({"options": SolveOptions(solver={"symetry_level": 0})}, "Did you mean 'symmetry_level'"),
        ({"options": SolveOptions(solver={"symmetry_level": "high"})}, "does not suit"),
        ({"options": SolveOptions(solver={"num_workers": 8})}, "SolveOptions.workers"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        quick_plan(**{"tables": [TABLE], **arguments})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_embeddings": 0}, "num_embeddings: must be greater than 0"),
        ({"embedding_dim": 2.5}, "embedding_dim"),
        ({"num_embeddings": 10**12, "embedding_dim": 1024}, r"over 2\*\*46"),
        ({"pooling": "max"}, "pooling: 'max' is not supported"),
        ({"dtyp": "fp16"}, "Did you mean 'dtype'"),
        ({"sequence": True, "pooling": "mean"}, "not pooled"),
    ],
)
def test_a_bad_table_is_named_with_its_field(fields, message):
    with pytest.raises(InputError, match=f"Table 't': .*{message}"):
        Table(**{"name": "t", "num_embeddings": 10, "embedding_dim": 8, **fields})


@pytest.mark.parametrize(
    ("reserve", "expected"),
    [(0.25, 5 * GIB), ("25%", 5 * GIB), ("3GiB", 3 * GIB), (0, 0), (None, 3 * GIB + 20 * 512 * 8)],
)
def test_the_reserve_is_a_share_a_size_or_the_default(reserve, expected):
    result = plan([TABLE], gpu(20), world_size=2, reserve=reserve)
    assert set(result.ranks.reserved_device_bytes) == {expected}


def test_one_pooling_factor_counts_for_each_feature():
    once, each = (
        Table("t", 99, 8, feature_names=["a", "b"], pooling_factors=p) for p in (5, [5, 5])
    )
    assert quick_plan([once]).step_ms == quick_plan([each]).step_ms


def test_hosts_are_assumed_aloud_when_the_profile_does_not_divide_the_world():
    result = quick_plan([TABLE], world_size=12)
    assert result.ranks.host.max() == 1
    assert "hosts of 6 ranks" in result.warnings[0]


def test_listed_hosts_that_would_be_overfull_get_a_warning():
    job = {"tables": [Table("t", 1000, 8)], "hardware": ["h100", "a100-40gb"], "optimizer": "sgd"}
    assert "Assumed 16 ranks on each" in plan(**job, world_size=32).warnings[0]
    assert not any("Assumed" in text for text in plan(**job, world_size=16).warnings)


def test_a_plan_given_as_statistics_is_not_taken_for_a_newer_version():
    job = {"tables": [Table("t", 1000, 8)], "hardware": "h100", "world_size": 2}
    with pytest.raises(InputError, match=r"is not from Statistics\.to_json"):
        plan(**job, statistics=plan(**job).to_json())
