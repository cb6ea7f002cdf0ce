"""Where the step goes, on built GPU traces whose times are known."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.built_trace import Job, Kernel
from planner import read_trace
from planner.traces.parts import Part, part_of_scope
from support.text import words
from support.traces import PARTS, parts_of, renamed, without, written

NODE = "autograd::engine::evaluate_function: "


def first_rank(folder, job=None, edit=list):
    return read_trace(written(folder, job, edit, ranks=[0]))


def test_each_part_has_its_time_and_the_exposed_ones_make_the_step(tmp_path):
    trace = read_trace(written(tmp_path))
    assert list(trace.parts.columns) == ["rank", "part", "ms", "exposed_ms"]
    assert parts_of(trace, 0) == parts_of(trace, 1) == PARTS
    assert trace.step_ms == pytest.approx(17)
    assert list(trace.parts.groupby("rank").exposed_ms.sum()) == pytest.approx([17, 17])
    assert trace.most_saved_ms == pytest.approx(0.5 + 1 + 1 + 3 + 2)
    assert (trace.straggler, trace.warnings) == (None, [])
    assert str(trace).startswith("Sharding is worth a look: embeddings cost 7.50 ms (44%)")


def test_a_job_that_sharding_cannot_help_is_told_so_first(tmp_path):
    text = words(first_rank(tmp_path, Job(dense_ms=89)))
    assert text.startswith("Sharding is not the problem: no plan could save more than 7.5")
    assert "Largest part: dense work, which is 90%" in text
    assert "Next: start with the largest part. A gain of 1% of the step can still repay" in text


def test_no_audit_is_advised_where_it_could_not_advise_a_switch(tmp_path):
    text = words(read_trace(written(tmp_path, Job(dense_ms=800))))
    assert "Next: keep your plan" in text
    assert "audit" not in text


def test_one_rank_cannot_rule_out_that_its_all_reduce_waits_for_a_lookup(tmp_path):
    class Uneven(Job):
        def kernels(self):
            *before, lookup, all_reduce = super().kernels()
            return [*before, lookup._replace(ms=[2, 52]), all_reduce]

    job = Uneven(dense_ms=89)
    assert read_trace(written(tmp_path / "all", job)).most_saved_ms == pytest.approx(57.5)
    text = words(first_rank(tmp_path / "one", job))
    assert text.startswith("Sharding is not the problem, as far as this trace shows")
    assert "It leaves out 51.5 ms in other collectives" in text


@pytest.mark.parametrize("lead_ms", [6, 12, 16])
def test_a_cpu_that_runs_ahead_changes_nothing(tmp_path, lead_ms):
    trace = first_rank(tmp_path, Job(lead_ms=lead_ms, idle_ms=0))
    assert parts_of(trace) == {part: ms for part, ms in PARTS.items() if part != "idle"}


@pytest.mark.parametrize(
    ("slow", "cause", "reason", "saved"),
    [
        # One of the 5 ms for which the others wait is hidden behind their dense work.
        ("forward_ms", "forward_lookup", "its forward lookup takes longer", 12.5),
        ("dense_ms", "dense", "its dense work takes longer", 7.5),
        ("idle_ms", "idle", "its CPU launches work late", 7.5),
    ],
)
def test_the_straggler_is_named_with_its_cause(tmp_path, slow, cause, reason, saved):
    usual = getattr(Job(), slow)
    trace = read_trace(written(tmp_path, Job(4, **{slow: [usual, usual, usual + 5, usual]})))
    assert trace.straggler[:2] == (2, cause)
    assert 4 <= trace.straggler.delay_ms <= 5.01
    assert trace.ranks.waiting_ms[2] == pytest.approx(0, abs=0.01)
    assert trace.ranks.waiting_ms[0] == pytest.approx(trace.straggler.delay_ms)
    assert trace.most_saved_ms == pytest.approx(saved, abs=0.01)
    assert f"Straggler: rank 2, mostly because {reason}" in words(trace)


def test_waiting_in_the_all_reduce_for_a_late_lookup_can_be_saved(tmp_path):
    class Uneven(Job):
        def kernels(self):
            *before, lookup, all_reduce = super().kernels()
            return [*before, lookup._replace(ms=[2, 8]), all_reduce]

    trace = read_trace(written(tmp_path, Uneven()))
    assert parts_of(trace)["all_reduce"] == (7.5, 7.5)
    assert trace.straggler[:2] == (1, "backward_lookup")
    assert trace.most_saved_ms == pytest.approx(7.5 + 6)
    assert "A plan could shorten 6.00 ms of that" in words(trace)


def test_waiting_in_two_exchanges_at_once_counts_once(tmp_path):
    class Twice(Job):
        def kernels(self):
            found = super().kernels()
            return [*found[:7], found[6]._replace(beside=True), *found[7:]]

    trace = read_trace(written(tmp_path, Twice(dense_ms=[6, 11])))
    assert trace.straggler == (1, "dense", pytest.approx(5))
    assert "Moving tables would not help" in words(trace)


def test_one_rank_cannot_name_a_straggler(tmp_path):
    trace = first_rank(tmp_path, Job(idle_ms=[1, 9]))
    assert trace.straggler is None
    assert trace.ranks.waiting_ms.isna().all()
    assert "Straggler: unknown" in words(trace)
    assert "includes waiting for other ranks" in words(trace)


def test_ranks_of_different_groups_do_not_wait_for_each_other(tmp_path):
    def in_group(name):
        group = {"Process Group Name": name}
        return lambda events: [one | {"args": one["args"] | group} for one in events]

    written(tmp_path, Job(4), in_group("1"), ranks=[0, 1])
    written(tmp_path, Job(4, dense_ms=10), in_group("2"), ranks=[2, 3])
    trace = read_trace(tmp_path)
    assert list(trace.ranks.waiting_ms) == pytest.approx([0] * 4, abs=0.01)


@pytest.mark.parametrize(
    ("kernel", "part", "saved"),
    [
        (Kernel("Memcpy HtoD (Pinned -> Device)", ["aten::copy_"], 3), "copies", 0),
        (Kernel("cat", ["## EmbeddingBagCollectionAwaitable wait() ##"], 3), "output_packing", 3),
        (
            Kernel("ncclKernel", ["## 2d_weight_sync ##", "nccl:all_reduce"], 3, (9, "int")),
            "sync",
            3,
        ),
        (Kernel("ncclKernel", ["nccl:_all_gather_base"], 3, (9, "float")), "other_collectives", 0),
    ],
)
def test_further_parts_are_kept_apart(tmp_path, kernel, part, saved):
    class Longer(Job):
        def kernels(self):
            return [*super().kernels(), kernel]

    trace = first_rank(tmp_path, Longer())
    assert parts_of(trace) == PARTS | {part: (3, 3)}
    assert trace.most_saved_ms == pytest.approx(7.5 + saved)


def test_the_all_reduce_of_data_parallel_tables_can_be_saved(tmp_path):
    dense = renamed(
        **{f"{NODE}torch::autograd::Cpp": f"{NODE}CppNode<SplitLookupFunction_Dense_Op>"}
    )
    assert first_rank(tmp_path, edit=dense).most_saved_ms == pytest.approx(7.5 + 1.5)


def test_older_and_other_names_give_the_same_parts(tmp_path):
    names = {
        "All2All_Pooled_fwd": "## alltoall_fwd_single ##",
        "[output_dist]": "## forward ##",
        "[lookup]": "DistributedDataParallel.forward",
        "ncclDevKernel": "rccl_main_kernel(ncclDevComm*)",
        "cudaLaunchKernel": "hipExtModuleLaunchKernel",
    }
    old = {"kernel": "Kernel", "cuda_runtime": "Runtime"}

    def edit(events):
        return [one | {"cat": old.get(one["cat"], "Operator")} for one in renamed(**names)(events)]

    assert parts_of(first_rank(tmp_path, edit=edit)) == PARTS


def test_the_gpus_copies_of_annotations_are_no_work(tmp_path):
    def edit(events):
        marked = [one for one in events if one["cat"] == "user_annotation"]
        return events + [one | {"cat": "gpu_user_annotation", "dur": 9e3} for one in marked]

    assert parts_of(first_rank(tmp_path, edit=edit)) == PARTS


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("## ReduceScatterV_fwd (tensor) ##", Part.outputs),
        ("## Variable_Batch_All2All_Pooled_bwd ##", Part.outputs),
        ("All2All_Seq_Req_WaitBackward", Part.outputs),
        ("## start_sparse_data_dist 3 ##", Part.ids),
        ("## sharded_module_prefetch 3 ##", Part.forward_lookup),
        ("fbgemm::int_nbit_split_embedding_codegen_lookup_function", Part.forward_lookup),
        ("torch::autograd::CppNode<SplitVBELookupFunction_adam_Op_pt2>", Part.backward_lookup),
        ("## input_postproc <class 'Hash'> 2 ##", Part.dense),
        ("## forward 2 ##", None),
        ("aten::embedding_bag", None),
    ],
)
def test_torchrecs_other_names_are_known(name, part):
    assert part_of_scope(name) == part


def test_every_annotation_of_the_installed_torchrecs_collectives_is_known():
    source = Path(find_spec("torchrec").origin).parent / "distributed" / "comm_ops.py"
    names = re.findall(r'record_function\(\s*"(.*?)"', source.read_text())
    assert len(names) > 20
    assert [name for name in names if part_of_scope(name) != Part.outputs] == []


def test_a_job_without_embeddings_gets_no_firm_verdict(tmp_path):
    class Plain(Job):
        def kernels(self):
            return [one for one in super().kernels() if "aten::addmm" in one.scopes]

    assert "as far as this trace shows: it has no lookup" in words(first_rank(tmp_path, Plain()))


def test_idle_time_is_put_down_to_the_cpu_only_while_nothing_is_queued(tmp_path):
    def edit(events):
        steps = [one for one in events if one["name"].startswith("ProfilerStep")]
        ending = {"name": "## start_sparse_data_dist 1 ##", "dur": 400}
        return events + [one | ending | {"ts": one["ts"] + 16_500} for one in steps]

    text = words(first_rank(tmp_path, edit=edit))
    assert "Idle: 1.00 ms, of which the GPU waits 1.00 ms for the CPU" in text
    assert "The CPU spends 0.40 ms of those in torchrec's code" in text
    assert "the GPU waits 0.00 ms for the CPU" in words(first_rank(tmp_path, Job(lead_ms=6)))


def test_without_marked_steps_they_are_found_by_the_passes(tmp_path):
    trace = first_rank(tmp_path, edit=without("ProfilerStep"))
    assert (trace.step_ms, parts_of(trace)) == (pytest.approx(17), PARTS)
    assert "schedule(" in trace.warnings[0]


def test_one_unmarked_step_is_the_whole_trace(tmp_path):
    trace = first_rank(tmp_path, Job(steps=1), without("ProfilerStep"))
    assert trace.step_ms == pytest.approx(16, abs=0.01)
    assert "ms that were traced" in words(trace)


def test_an_empty_last_step_is_left_out(tmp_path):
    def edit(events):
        last = events[-1]
        return [*events, last | {"name": "ProfilerStep#14", "ts": last["ts"] + 17e3, "dur": 20}]

    assert first_rank(tmp_path, edit=edit).step_ms == pytest.approx(17)


def test_a_step_of_several_batches_is_pointed_out(tmp_path):
    def edit(events):
        first = next(one for one in events if one["name"] == "ProfilerStep#11")
        return [*without("ProfilerStep")(events), first | {"dur": 51e3}]

    assert "holds about 3 batches" in first_rank(tmp_path, edit=edit).warnings[0]


def test_without_shapes_only_the_bytes_are_missing(tmp_path):
    def edit(events):
        return [one | {"args": {}} if "Input Dims" in one["args"] else one for one in events]

    assert "64.00 MiB" in str(first_rank(tmp_path))
    trace = first_rank(tmp_path, edit=edit)
    assert parts_of(trace) == PARTS
    assert "MiB" not in str(trace)
    assert "record_shapes=True" in trace.warnings[0]


def test_without_kernels_only_the_step_is_known(tmp_path):
    trace = first_rank(tmp_path, edit=without("kernel", "cuda_runtime"))
    assert (trace.step_ms, trace.most_saved_ms, len(trace.parts)) == (pytest.approx(17), None, 0)
    assert str(trace).startswith("The trace does not say where the 17.00 ms step goes")
    assert "ProfilerActivity.CUDA" in trace.warnings[0]


def test_without_operators_kernels_are_told_by_name(tmp_path):
    def edit(events):
        named = renamed(Radix="void split_embedding_backward_codegen_sgd_unweighted_kernel")
        return named(without("cpu_op", "user_annotation")(events))

    trace = first_rank(tmp_path, edit=edit)
    found = parts_of(trace)
    assert trace.step_ms == pytest.approx(17)
    assert [found[part][0] for part in ("forward_lookup", "outputs", "all_reduce")] == [1, 5, 1.5]
    assert any("ProfilerActivity.CPU" in text for text in trace.warnings)


def test_the_picture_has_the_parts_the_ranks_and_the_straggler(tmp_path):
    from matplotlib import pyplot

    parts, ranks = read_trace(written(tmp_path, Job(dense_ms=[6, 9]))).plot()
    pyplot.close(parts.figure)
    assert sum(bar.get_width() for bar in parts.containers[0]) == pytest.approx(20)
    assert sum(bar.get_width() for bar in parts.containers[1]) == pytest.approx(1)
    assert sum(bar.get_height() for bar in ranks.patches) == pytest.approx(40)
    assert "straggler, rank 1" in [text.get_text() for text in ranks.get_legend().get_texts()]
