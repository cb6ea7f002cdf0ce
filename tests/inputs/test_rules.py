import pytest

from constraints.matching import Matcher, merged
from planner import InputError, Rule

TABLES = [("a", "user_id"), ("b", "user_id"), ("a", "country"), ("a", "odd[0]")]


def rules_by_table(constraints, tables):
    matcher = Matcher(tables)
    return [merged(sources) for sources in matcher.sources(matcher.read(constraints))]


def test_rules_merge_field_by_field_and_the_more_exact_key_wins():
    rules = rules_by_table(
        {
            "b.user_id": "column_wise",
            "user_id": "row_wise|table_wise",
            "*": {"sharding_types": "data_parallel", "min_partition": 8},
            "user_*": Rule(min_partition=64),
            "odd[0]": "*:fused",
        },
        TABLES,
    )
    assert rules == [
        Rule(sharding_types=["row_wise", "table_wise"], min_partition=64),
        Rule(sharding_types="column_wise", min_partition=64),
        Rule(sharding_types="data_parallel", min_partition=8),
        Rule(sharding_types="data_parallel", compute_kernels="fused", min_partition=8),
    ]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("row_wise:fusd", "Did you mean 'fused'"),
        ({"min_partiton": 8}, "Did you mean 'min_partition'"),
        ({"min_partition": 0}, "min_partition: must be greater than 0"),
        ({"pooling_factors": [float("nan")]}, "pooling_factors.0"),
        ({"sharding_types": []}, "sharding_types"),
        ({"cache_params": {"load_factor": 2}}, "cache_params.load_factor"),
        (7, "not a rule"),
    ],
)
def test_a_bad_rule_names_its_key_and_field(rule, message):
    with pytest.raises(InputError, match=f"'country': .*{message}"):
        rules_by_table({"country": rule}, TABLES)


def test_all_bad_keys_are_reported_at_once():
    with pytest.raises(InputError, match=r"(?s)'contry' matches no table.*'item_\*' matches no"):
        rules_by_table({"contry": "row_wise", "item_*": "row_wise"}, TABLES)


def test_names_join_with_a_bar_in_a_field_too_and_a_bare_list_is_told_so():
    assert Rule(sharding_types="rw|tw", compute_kernels="uvm | fused") == Rule("tw|rw:fused|uvm")
    with pytest.raises(InputError, match="Join names with"):
        rules_by_table({"country": ["rw", "tw"]}, TABLES)
