"""A plan at a glance, as data that is ready for JSON."""

from collections import Counter
from typing import Any

from planner.cost.usage import Usage
from planner.io.plan_json import fingerprint_of
from planner.report.frames import ranks_frame, records_of, tables_frame
from planner.report.limits import limits_of, slowest_rank
from planner.report.pools import pools_of
from planner.report.proof import proof_of
from planner.result import Result
from planner.verify.imported import faults_in


def summary_of(result: Result, usage: Usage) -> dict[str, Any]:
    cluster = result.problem.cluster
    pools = [pools_of(result, usage, "device"), pools_of(result, usage, "host")]
    return {
        "fingerprint": fingerprint_of(result),
        "hardware": cluster.name,
        "world_size": cluster.world_size,
        "local_world_size": cluster.local_world_size,
        "batch_size": result.problem.batch_size,
        **proof_of(result, usage)._asdict(),
        "policy": result.policy.model_dump() if result.policy else {"name": "fastest"},
        "slowest_rank": slowest_rank(usage),
        "fits": all((one.used <= one.usable).all() for one in pools),
        "sharding_types": dict(Counter(one.sharding_type for one in result.placements)),
        "limits": limits_of(result, usage),
        "imported": result.imported,
        "faults": [fault.text for fault in faults_in(result, usage)],
        "warnings": list(result.warnings),
        "tables": records_of(tables_frame(result, usage)),
        "ranks": records_of(ranks_frame(result, usage)),
    }
