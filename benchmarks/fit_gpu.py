"""Fits the default cost model of GPUs to published timings, and prints its errors.

The folder holds trace_lookups.csv, trace_permutes.csv, width_sweeps.csv and nccl_measured.csv.
They are not part of this project: docs/cost-model.md names their sources.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from benchmarks.fit_nccl import PROFILES
from hardware_profiles.calibration import (
    COLLECTIVES,
    Calibration,
    Link,
    Links,
    Network,
    Steps,
    Terms,
    traffic_share,
)
from hardware_profiles.fitted import save_fitted
from planner import Table, load_profile, plan
from planner.measuring.calibrating.fitting import fit_error

_REFERENCE = 1555e9
_BANDWIDTHS = {"V100": 900e9, "A100-40GB": 1555e9, "A100 (inferred)": 1555e9, "A100-80GB": 2039e9}
_FLOAT_BYTES = 4
# Counted in the source, and not timed. A replica's gradient is zeroed, copied to its bucket and
# applied, which reads or writes 6 values for each weight. Any optimizer reads and writes each
# value of its state once.
_REPLICA_PASSES, _STATE_PASSES = 6, 2
# NVIDIA/recsys-examples, plain UVM on an H100: ids, distinct rows, width, and ms under SGD.
_UVM_TIMING = (2**20, 367_000, 128, 12.8)
# The same source, for a million sequence ids: Adam's time over SGD's. The rows are assumed alike.
_ADAM_OVER_SGD = 1.35
# argonne-lcf/alcf-nccl-tests, on Polaris: hosts, and the smallest all-to-all in microseconds.
_NETWORK_LATENCIES = {2: 35.0, 8: 126.0}
# A gain that a further type must show. Most of the error is common to a job's plans, and cancels.
_MARGIN = 0.02


def fit(columns: Mapping[str, Any], time: Any) -> dict[str, float]:
    """Least relative errors, with no negative coefficient."""
    time = np.asarray(time, dtype=float)
    counts = np.column_stack([np.broadcast_to(one, time.shape) for one in columns.values()])
    counts = counts / time[:, None]
    scales = np.maximum(np.linalg.norm(counts, axis=0), 1e-300)
    return dict(zip(columns, nnls(counts / scales, np.ones(len(time)))[0] / scales, strict=True))


def id_in_columns(sweep: pd.DataFrame) -> float:
    """The width whose columns cost as much as the id itself. Traces alone cannot part the two."""
    ns = fit({"kernel": 1, "id": sweep.ids, "read": sweep.ids * sweep.width}, sweep.time_us)
    return ns["id"] / ns["read"]


def fit_lookups(calls: pd.DataFrame, sweeps: pd.DataFrame) -> dict[str, float]:
    """Each phase apart. The sweeps give the shape in width, and the traces the scale."""
    usual = sweeps[sweeps.width <= 256]
    slow = _REFERENCE / calls.gpu.map(_BANDWIDTHS)
    ids, bags, width = calls.ids * slow, calls.bags * slow, calls.mean_width
    ns = dict.fromkeys(("kernel", "id", "bag", "read", "write", "weighted_read"), 0.0)
    sorting = fit({"kernel": 1, "id": ids, "bag": bags}, calls.bounds_us + calls.backward_prep_us)
    phases = [sorting]
    for sweep, time in (
        (usual[usual.series == "final"], calls.forward_us),
        (usual[usual.gpu == "MI350"], calls.backward_us - calls.backward_prep_us),
    ):
        columns = id_in_columns(sweep)
        counts = {"kernel": 1, "read": ids * (columns + width), "write": bags * width}
        found = fit(counts | {"weighted_read": ids * width * calls.weighted}, time)
        phases.append(found | {"id": found["read"] * columns})
    return {name: 1000 * sum(phase.get(name, 0.0) for phase in phases) for name in ns}


def lookup_us(ns: Mapping[str, float], calls: pd.DataFrame) -> Any:
    per_id = ns["id"] + calls.mean_width * (ns["read"] + ns["weighted_read"] * calls.weighted)
    work = calls.ids * per_id + calls.bags * (ns["bag"] + calls.mean_width * ns["write"])
    return (ns["kernel"] + work * _REFERENCE / calls.gpu.map(_BANDWIDTHS)) / 1000


def formula_us(call: Any) -> float:
    table = Table(
        "t",
        10**6,
        4 * round(call.mean_width / 4),
        pooling_factors=max(call.ids / call.bags, 1e-6),
        dtype="fp16" if call.weight_bytes == 2 else "fp32",
        is_weighted=bool(call.weighted),
    )
    gpu = load_profile("a100-80gb").replace(memory_bandwidth=_BANDWIDTHS[call.gpu])
    job: dict[str, Any] = {"world_size": 1, "optimizer": "sgd", "use": "tw:fused", "reserve": 0}
    found = plan([table], gpu, batch_size=int(call.bags), cost_model="torchrec", **job)
    return float(found.shards.lookup_ms.sum() * 1000)


def fit_permutes(permutes: pd.DataFrame) -> dict[str, float]:
    slow = _REFERENCE / permutes.gpu.map(_BANDWIDTHS)
    of_ids = permutes.op == "permute_ids"
    counts = {
        "kernel": 1,
        "sent_id": (permutes.count_in * slow)[of_ids],
        "sent_bag": (permutes.segments_out * permutes.batch * slow)[of_ids],
    }
    ids = fit(counts, permutes.gpu_us[of_ids])
    counts = {"kernel": 1, "element": (permutes.count_in * slow)[~of_ids]}
    outputs = fit(counts, permutes.gpu_us[~of_ids])
    # Column shards' outputs are put back in order, and their gradients out of it.
    us = {name: ids[name] for name in ("sent_id", "sent_bag")}
    return {n: 1000 * one for n, one in (us | {"column_output": 2 * outputs["element"]}).items()}


def fit_links(timings: pd.DataFrame, gpus: int) -> Links:
    fitted: dict[str, Any] = {}
    for name in COLLECTIVES:
        own = timings[(timings.op == name) & (timings.num_gpus == gpus)]
        found = fit({"latency": 1, "slowness": own.at_peak_us}, own.time_us)
        fitted[name] = Link(latency_us=found["latency"], efficiency=1 / found["slowness"])
    return Links(world_size=gpus, **fitted)


def link_us(links: Mapping[int, Links], row: Any) -> float:
    link = getattr(links[row.num_gpus], row.op)
    return float(link.latency_us + row.at_peak_us / link.efficiency)


def read_collectives(path: Path) -> pd.DataFrame:
    frame = pd.read_csv(path).replace({"op": {"alltoall": "all_to_all"}})
    frame = frame[frame.system.isin(list(PROFILES)) & frame.num_gpus.isin([2, 4, 8])]
    frame = frame.groupby(["system", "op", "num_gpus", "size_bytes"]).time_us.median().reset_index()
    speeds = frame.system.map(
        {s: load_profile(p).intra_host_bandwidth for s, p in PROFILES.items()}
    )
    shares = list(map(traffic_share, frame.op, frame.num_gpus))
    return frame.assign(at_peak_us=frame.size_bytes * shares / speeds * 1e6)


def show(what: str, ours: Any, formulas: Any, measured: Any) -> None:
    errors = [fit_error(list(np.asarray(one) / measured - 1)) for one in (ours, formulas)]
    cells = " | ".join(f"{one.median:.0%} | {one.ninetieth_percentile:.0%}" for one in errors)
    print(f"| {what} | {len(measured):,} | {cells} |")


def show_state_check(terms: Terms, calls: pd.DataFrame) -> None:
    """Prints how the counted time of optimizer state compares with what was published."""
    ids, distinct, width, _ = _UVM_TIMING
    sgd = ids * (terms.id + terms.bag + width * (terms.read + terms.write))
    adam = sgd + 2 * distinct * width * terms.element_state
    print(f"\nAdam over SGD: {adam / sgd:.2f} estimated, and {_ADAM_OVER_SGD} measured.")
    own = calls[calls.optimizer == "adagrad"]
    state_us = own.ids * own.mean_width * terms.element_state / 1000
    share = (state_us * _REFERENCE / own.gpu.map(_BANDWIDTHS) / own.total_us).max()
    print(f"State for each element is at most {share:.1%} of any lookup that was fitted.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    sweeps = pd.read_csv(folder / "width_sweeps.csv")
    calls = pd.read_csv(folder / "trace_lookups.csv")
    # Each configuration counts once, however many steps were traced.
    calls = (
        calls.groupby(["trace", "gpu", "optimizer", "weighted", "features"])
        .median(numeric_only=True)
        .reset_index()
    )
    jobs = calls.trace.str.replace(r"^param.*|/sampled.*", "", regex=True)
    for job in jobs.unique():
        others = fit_lookups(calls[jobs != job], sweeps)
        calls.loc[jobs == job, "left_out_us"] = lookup_us(others, calls[jobs == job])
    calls["formula_us"] = [formula_us(call) for call in calls.itertuples()]

    print("| Timings | Count | Median error | 90th percentile | Formulas' median | 90th |")
    print("|---|" + "--:|" * 5)
    for what, own in (("Lookups", calls), ("Of those, over a million ids", calls[calls.ids > 1e6])):
        show(what, own.left_out_us, own.formula_us, own.total_us)
    collectives = read_collectives(folder / "nccl_measured.csv")
    nvlink = collectives[collectives.system != "l40s"]
    for system, own in collectives.groupby("system"):
        links = {gpus: fit_links(nvlink[nvlink.system != system], gpus) for gpus in (2, 4, 8)}
        estimates = [link_us(links, row) for row in own.itertuples()]
        show(f"Collectives on {PROFILES[str(system)]}", estimates, own.at_peak_us, own.time_us)

    ns = fit_lookups(calls, sweeps) | fit_permutes(pd.read_csv(folder / "trace_permutes.csv"))
    kernel, per_pass = ns.pop("kernel"), _FLOAT_BYTES / _REFERENCE * 1e9
    terms = Terms(
        exchanged_type=kernel,
        replicated_type=kernel,
        # There is no `row_state`: the traces ran row-wise Adagrad, so the fitted terms hold it.
        element_state=_STATE_PASSES * per_pass,
        replica=_REPLICA_PASSES * per_pass,
        replica_element_state=_STATE_PASSES * per_pass,
        **ns,
    )
    h100, (ids, distinct, width, ms) = load_profile("h100"), _UVM_TIMING
    on_device_ms = ids * (terms.id + terms.read * width) * _REFERENCE / h100.memory_bandwidth / 1e6
    # A row is read in the forward pass, and read and written in the backward pass.
    at_peak_ms = 3 * distinct * width * _FLOAT_BYTES / h100.host_link_bandwidth * 1000
    show_state_check(terms, calls)
    latency = fit(
        {"first": 1, "host": np.array(list(_NETWORK_LATENCIES))}, list(_NETWORK_LATENCIES.values())
    )
    in_host = tuple(fit_links(nvlink, gpus) for gpus in (2, 4, 8))
    network = Network(
        latency_us=latency["first"],
        latency_us_per_host=latency["host"],
        # No bandwidth across hosts was published, so it is taken to be used as well as NVLink's.
        efficiency=in_host[-1].all_to_all.efficiency,
    )
    steps = Steps(
        ns=terms,
        memory_bandwidth=_REFERENCE,
        host_link_efficiency=at_peak_ms / (ms - on_device_ms),
        margin=_MARGIN,
        lookup_error=fit_error(list(calls.left_out_us / calls.total_us - 1)),
    )
    save_fitted("cuda", Calibration(links=in_host, network=network, steps=steps))


if __name__ == "__main__":
    main()
