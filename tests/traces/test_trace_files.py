"""Traces as people hand them over: packed, in folders, cut off, damaged or too large."""

import gzip
import json
import random
import shutil

import pytest

from benchmarks.built_trace import Job
from planner import InputError, read_trace
from planner.traces import chrome, files
from support.command import shardplan
from support.traces import PARTS, parts_of, text_of, without, written


def read(tmp_path, content, name="trace.json"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(tmp_path / name)


def in_profilers_order(events):
    """The CPU's operators come first, and then the GPU's events."""
    return sorted(events, key=lambda one: one["cat"] in ("kernel", "cuda_runtime"))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("aten::addmm", "aten::\tä").encode("cp1252"),
        lambda text: json.dumps(json.loads(text)["traceEvents"]),
        lambda text: text.replace('"rank": 0', '"rank": "0"').replace('"dur": 0,', '"dur": "0",'),
        # The profiler does not escape a Windows path.
        lambda text: text[:-1] + r', "traceName": "C:\Users\me\trace.json"}',
    ],
)
def test_a_file_gives_the_same_however_it_was_saved(tmp_path, saved):
    trace = read(tmp_path, saved(text_of()))
    assert (parts_of(trace), trace.warnings) == (PARTS, [])


def test_events_may_straddle_reads_and_the_rank_may_follow_them(tmp_path, monkeypatch):
    monkeypatch.setattr(chrome, "_AHEAD", 700)
    monkeypatch.setattr(files, "_READ_BYTES", 101)
    backwards = dict(reversed(json.loads(text_of(rank=1)).items()))
    assert parts_of(read(tmp_path, json.dumps(backwards)), rank=1) == PARTS


@pytest.mark.parametrize("kind", ["gztar", "tar", "zip"])
def test_an_archive_is_read_like_its_folder(tmp_path, kind):
    folder = written(tmp_path / "traces")
    (folder / "._host_0.pt.trace.json").write_bytes(b"\0\5\26\7")
    trace = read_trace(shutil.make_archive(tmp_path / "all", kind, tmp_path, "traces"))
    assert (parts_of(trace, 1), trace.warnings) == (PARTS, [])


def test_a_folder_gives_each_ranks_latest_trace_and_names_what_is_no_trace(tmp_path):
    written(tmp_path / "a", baseTimeNanoseconds=2 * 10**18)
    written(tmp_path / "b", Job(dense_ms=50), baseTimeNanoseconds=10**18)
    (tmp_path / "plan.json").write_text('{"format": "shardplan"}')
    trace = read_trace(tmp_path)
    assert trace.step_ms == pytest.approx(17)
    assert "left out 2" in trace.warnings[0]
    assert "'plan.json'" in trace.warnings[1]


def test_a_file_without_a_rank_takes_that_of_its_name(tmp_path):
    for rank, name in enumerate(["trace-rank3.json", "other.json"]):
        (tmp_path / name).write_text(text_of(rank=rank, distributedInfo=None))
    trace = read_trace(tmp_path)
    assert list(trace.ranks["rank"]) == [0, 3]
    assert "name no rank" in trace.warnings[0]


def test_traces_of_two_jobs_are_refused(tmp_path):
    written(tmp_path / "a")
    written(tmp_path / "b", Job(ranks=3))
    with pytest.raises(InputError, match=r"different jobs: .* has 2 ranks, and .* has 3"):
        read_trace(tmp_path)


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)])
def test_a_cut_off_file_gives_its_whole_steps_or_at_least_their_length(tmp_path, pack):
    content, steps = pack(text_of(Job(steps=4), edit=in_profilers_order).encode()), set()
    for percent in (50, 72, 78, 85, 92, 99):
        trace = read(tmp_path, content[: len(content) * percent // 100])
        assert trace.step_ms == pytest.approx(17)
        assert parts_of(trace) in (PARTS, {})
        assert "cut off" in trace.warnings[-1]
        steps.add(trace.ranks.steps[0] if len(trace.parts) else 0)
    assert steps == {0, 1, 2, 3}


def test_a_rank_without_a_whole_step_is_left_out(tmp_path):
    whole = read_trace(written(tmp_path, Job(3)))
    written(tmp_path, Job(3, steps=1), without("ProfilerStep"), ranks=[2])
    trace = read_trace(tmp_path)
    assert trace.ranks["rank"].tolist() == [0, 1]
    assert trace.step_ms == pytest.approx(whole.step_ms)
    assert trace.warnings == [
        "Left out what has no whole step, and may be cut off: 'host_2.pt.trace.json'."
    ]


def test_a_cut_off_rank_does_not_spoil_the_others(tmp_path):
    path = (
        written(tmp_path, Job(3, dense_ms=[6, 9, 6]), in_profilers_order) / "host_2.pt.trace.json"
    )
    path.write_text(path.read_text()[:20_000])
    trace = read_trace(tmp_path)
    assert trace.straggler.rank == 1
    assert trace.warnings[0].startswith("On rank 2: The file is cut off")


def test_damaged_events_are_left_out_and_counted(tmp_path):
    text = text_of().replace('"aten::linear"', '"say "hi""', 2).replace('"aten::addmm"', "7", 1)
    trace = read(tmp_path, text)
    line = text[: text.index('"say')].count("\n") - 2
    assert parts_of(trace) == PARTS
    assert f"2 event(s) that are not JSON, the first at line {line}." in trace.warnings[0]
    assert "1 event(s) without a valid name" in trace.warnings[1]


@pytest.mark.slow
def test_no_mangling_of_events_crashes(tmp_path):
    draw, shown = random.Random(0), 0
    odd = [None, "", "x", -1, 0, 1e30, 1e17, float("nan"), [], {}, {"Input Dims": [[[]]]}, True]
    for _ in range(12):
        share = draw.choice([0.02, 0.3, 0.9])

        def edit(events, share=share):
            for one in draw.sample(events, round(len(events) * draw.choice([0.05, 0.6, 1]))):
                changes = (
                    {draw.choice(list(one)): draw.choice(odd)} if draw.random() < share else {}
                )
                yield one | changes

        done = shardplan(f"trace {written(tmp_path, Job(steps=2), edit)}")
        assert done.code in (0, 2)
        shown += "Where the step goes" in done.out
    assert shown >= 5


@pytest.mark.parametrize(
    "content",
    ["", "name,rows\na,1\n", "{}", '{"traceEvents": []}', "[1, 2]", "[" * 10**5, b"\x1f\x8bx"],
)
def test_what_is_no_trace_is_refused_with_the_way_to_record_one(tmp_path, content):
    with pytest.raises(InputError, match=r"holds no trace.*tensorboard_trace_handler"):
        read(tmp_path, content)


def test_a_wrong_path_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent.*Check the path"):
        read_trace(tmp_path / "absent")
    with pytest.raises(InputError, match="holds no trace"):
        read_trace(tmp_path)
    with pytest.raises(InputError, match="A dict is not a trace"):
        read_trace({})


@pytest.mark.parametrize("limit", ["MOST_GIB_OF_A_FILE", "MOST_GIB"])
def test_a_file_over_a_limit_is_refused_from_its_first_part(tmp_path, monkeypatch, limit):
    content = text_of(Job(steps=60)).encode()
    (tmp_path / "trace.json.gz").write_bytes(gzip.compress(content, 0))
    monkeypatch.setattr(files, "_SAMPLE_BYTES", len(content) // 5)
    monkeypatch.setattr(files, limit, 0.8 * len(content) / 2**30)
    pieces = []
    with pytest.raises(InputError, match=r"The limits are .* record fewer steps"):
        pieces.extend(piece for _, text in files.TraceFiles(tmp_path, len) for piece in text)
    assert sum(map(len, pieces)) < len(content) / 4
    monkeypatch.setattr(files, limit, 1.3 * len(content) / 2**30)
    assert read_trace(tmp_path).step_ms == pytest.approx(17)
