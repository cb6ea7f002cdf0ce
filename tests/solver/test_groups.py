"""Pins and groups on jobs beyond brute force."""

from random import Random

import pytest

from planner import InputError, Plan, Rule, Table
from planner.verify import fault_messages
from support.jobs import gpu, placed, problem_for, quick_plan, sized


def ranks_by_table(result):
    return {row.table: set(row.ranks) for row in result.tables.itertuples()}


def test_pins_and_groups_hold_among_many_tables():
    random = Random(0)
    tables = [
        Table(f"t{i}", random.randint(10**4, 10**7), 64, pooling_factors=random.randint(1, 40))
        for i in range(90)
    ]
    rules = {
        "t1?": Rule(apart="spread"),
        "t2[0-2]": Rule(together="a"),
        "t21": Rule(ranks=[5, 6]),
        "t2[3-4]": Rule(together="b"),
        "t2[24]": Rule(apart=["a-b"]),
        "t3?": Rule(ranks=range(8, 16)),
    }
    result = quick_plan(tables, world_size=16, constraints=rules)
    on = ranks_by_table(result)
    assert on["t20"] == on["t21"] == on["t22"] in ({5}, {6})
    assert on["t23"] == on["t24"] != on["t22"]
    spread = [on[f"t1{digit}"] for digit in range(10)]
    assert sum(map(len, spread)) == len(set.union(*spread))
    assert min(min(on[f"t3{digit}"]) for digit in range(10)) >= 8
    assert result.gap < 0.1
    assert Plan.from_json(result.to_json()) == result


def test_a_group_that_outgrows_its_device_offloads_its_coldest_tables():
    tables = [sized(f"t{i}", 1 + i / 100, pooling_factors=1 + 20 * (i % 2)) for i in range(30)]
    result = quick_plan(tables, gpu(24), 4, constraints={"*": Rule(together="all")})
    frame = result.tables
    assert len(set(result.shards["rank"])) == 1
    assert set(frame.compute_kernel[1::2]) == {"fused"}
    assert result.gap < 0.1


def test_the_plan_records_which_rule_set_what():
    rules = {"*": "*:fused", "user_*": Rule("rw|tw", ranks=[1]), "user_id": "tw"}
    result = quick_plan([Table("user_id", 99, 8), Table("item", 99, 8)], constraints=rules)
    assert Plan.from_json(result.to_json()).rules[["table", "field", "set_by"]].values.tolist() == [
        ["user_id", "sharding_types", "user_id"],
        ["user_id", "compute_kernels", "*"],
        ["user_id", "ranks", "user_*"],
        ["item", "compute_kernels", "*"],
    ]


@pytest.mark.parametrize(
    ("rule", "ranks", "fault"),
    [
        (Rule(ranks=0), [0, 1], "outside its rule's ranks"),
        (Rule(together="g"), [0, 1], "'a', 'b' must lie together on one device"),
        (Rule(apart="g"), [1, 1], "'a' and 'b' must be apart, and share rank 1"),
    ],
)
def test_the_verifier_holds_a_plan_to_them(rule, ranks, fault):
    tables = [Table(name, 99, 8) for name in "ab"]
    placements = [placed(t, "table_wise", [rank]) for t, rank in zip(tables, ranks, strict=True)]
    (found,) = fault_messages(problem_for(tables, gpu(), rules={"*": rule}), placements)
    assert fault in found


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"ranks": [0, 2]}, "no rank 2. Give ranks from 0 to 1"),
        ({"ranks": -1}, "ranks.0"),
        ({"ranks": []}, "ranks"),
        ({"together": True}, "group's label"),
        ({"together": ["a", "b"]}, "group's label"),
        ({"apart": []}, "group's label"),
    ],
)
def test_a_bad_pin_or_label_is_named(rule, message):
    with pytest.raises(InputError, match=f"'t': .*{message}"):
        quick_plan([Table("t", 99, 8)], constraints={"t": rule})


def test_a_group_that_must_offload_is_not_undone_by_the_padding_of_its_caches():
    random = Random(1)
    tables = [
        sized(f"t{i}", 10 ** random.uniform(-1.5, 0.3), random.choice([32, 64, 128, 256]))
        for i in range(60)
    ]
    result = quick_plan(tables, gpu(16), world_size=4, constraints={"*": Rule(together="a")})
    assert set(result.tables.compute_kernel) == {"fused", "fused_uvm_caching"}
    assert result.gap < 0.25
