"""The samples are what `support/torchrec_log.py` wrote under each release."""

import json
from pathlib import Path

import pytest

from planner import InputError, Rule, Table, plan
from planner.io.planner_log import read_log
from planner.io.tables import read_tables_file
from support.jobs import QUICK

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "tests" / "samples" / "torchrec-1.9.2.log"
LOGS = sorted(EXAMPLE.parent.glob("torchrec-*.log"))
TEXT = EXAMPLE.read_text()
LINES = [line.partition("stats:")[2] for line in TEXT.splitlines()]
BAGS = {"module": "sparse.ebc"}
TABLES = [
    Table("history", 2_000_000, 64, pooling_factors=50, sequence=True, module="ec"),
    Table("tags", 50_000, 32, pooling_factors=5, is_weighted=True, module="scored"),
    Table("user", 40_000_000, 128, pooling_factors=3, **BAGS),
    Table("item", 8_000_000, 128, pooling_factors=[6.75, 6.75], **BAGS),
    Table("wide", 1_000_000, 512, pooling_factors=2, **BAGS),
    Table("shop", 3_000_000, 64, pooling_factors=20, **BAGS),
    Table("country", 200, 16, **BAGS),
    Table("cold", 90_000_000, 64, **BAGS),
]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="train.log", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def assert_is_the_job(log):
    assert [row.table for row in log.rows] == TABLES
    assert (log.world_size, log.local_world_size, log.batch_size) == (4, 2, 1024)
    assert (log.device_memory, log.reserve) == pytest.approx((40 * 2**30, 6.015 * 2**30))
    assert log.rows[-1].rule.cache_params.load_factor == 0.1


@pytest.mark.parametrize("path", LOGS, ids=lambda path: path.stem)
def test_each_release_gives_the_same_job(path):
    assert_is_the_job(read_log(path))


FORMS = {
    "bare": lambda n, line: line,
    "glog": lambda n, line: f"I0412 10:00:{n % 60:02}.123456 1403 stats.py:412] {line}",
    "docker": lambda n, line: f"#12 {n}.5 [worker #1] {line}",
    "coloured": lambda n, line: f"\x1b[32m{line}\x1b[0m",
    "json": lambda n, line: json.dumps({"message": line, "level": "INFO"}),
    "windows": lambda n, line: f"{line}\r",
    "progress": lambda n, line: f"\r 5%|#    | 5/100 {line}\nloss # 0.{n} # ok",
    "two ranks": lambda n, line: f"[rank0]:{line}\n[rank1]:{line}",
    "a rank behind": lambda n, line: f"0: {line}\n1: {LINES[max(0, n - 3)]}",
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_whatever_surrounds_the_lines(saved, form):
    log = read_log(saved("\n".join(form(n, line) for n, line in enumerate(LINES))))
    assert_is_the_job(log)
    assert not any("several" in warning for warning in log.warnings)


def test_a_log_is_known_by_its_content(saved):
    result = plan(saved(TEXT, "stdout", "utf-16"), "a100-40gb", options=QUICK)
    assert (result.world_size, len(result.tables)) == (4, 8)
    csv = saved("name,num_embeddings,embedding_dim\na,9,8\n", "tables.log")
    assert len(plan(csv, "a100-40gb", world_size=1).tables) == 1


def test_of_several_plans_the_last_is_read(saved):
    log = read_log(saved(TEXT.replace("40000000", "30000000") + TEXT))
    assert_is_the_job(log)
    assert f"Read the last, from line {len(LINES) + 2}" in log.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch 1\n", r"setLevel\('INFO'\)"),
        ("\n".join(x for x in LINES if "ebc.shop" not in x), "counts 8 tables, and lists 7"),
        ("\n".join(" ".join(line.split()) for line in LINES), "with its spacing"),
        (TEXT.replace("40000000", "4000x000"), "column 'Hash Size': '4000x000' is not a number"),
        (TEXT.replace("1,1,3,3", "1,1,3,x"), r"line \d+: '1,1,3,x' are no ranks"),
        (TEXT.replace("sparse.ebc.shop", "sparse.ebc.user"), "differs on line"),
    ],
    ids=["none", "lost", "squeezed", "number", "ranks", "mixed"],
)
def test_a_damaged_log_gets_place_and_remedy(saved, text, message):
    with pytest.raises(InputError, match=message):
        plan(saved(text), "a100-40gb")


def test_what_the_log_does_not_hold_is_named(saved):
    cut = saved(TEXT[: TEXT.index("Batch Size")].replace("TWRW", "  TW"))
    said = " ".join(plan(cut, "h100", options=QUICK).warnings)
    for name in ("batch_size", "reserve", "local_world_size", "optimizer", "dtype", "be missing"):
        assert name in said
    assert "pooling_factors: 'sparse.ebc.country', 'sparse.ebc.cold'" in said
    assert "devices of 40.00 GiB" in " ".join(plan(EXAMPLE, "h100", options=QUICK).warnings)


def test_arguments_override_the_log_and_rules_add_to_it():
    rules = {"sparse.ebc.cold": Rule("row_wise:fused_uvm_caching")}
    result = plan(EXAMPLE, "h100", world_size=8, batch_size=64, constraints=rules, options=QUICK)
    assert "8 x h100 (1 host), batch 64" in str(result)
    assert set(result.rules.field) == {"sharding_types", "compute_kernels", "cache_params"}


def test_the_columns_work_as_the_headers_of_a_csv(saved):
    short = "FQN,Pooling Factor,Emb Dim,Hash Size\nm.ebc.t0,3.0,128,5000\n"
    expected = Table("t0", 5000, 128, pooling_factors=3, module="m.ebc")
    assert read_tables_file(saved(short, "a.csv")) == ([expected], [])
    rows = [line.strip("# ").split("   ") for line in LINES if "FQN" in line or "Sharder" in line]
    whole = "\n".join("\t".join(cell.strip() for cell in row if cell.strip()) for row in rows)
    assert read_tables_file(saved(whole, "a.tsv"))[0] == TABLES


def test_our_own_columns_come_first(saved):
    text = "name,num_embeddings,embedding_dim,hash_size,features\na.b,9,8,77,3\n"
    tables, warnings = read_tables_file(saved(text, "a.csv"))
    assert tables == [Table("a.b", 9, 8)]
    assert "'hash_size', 'features'" in warnings[0]
