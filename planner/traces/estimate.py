"""Sets the cost model's estimate for a plan beside what a trace of that plan measured."""

from collections.abc import Iterator
from functools import cached_property
from typing import Final

import numpy as np
import pandas as pd

from constraints.errors import InputError
from hardware_profiles.calibration import Calibration
from planner.cost.links import id_latency_ms, latency_ms
from planner.cost.usage import Usage, usage_of
from planner.problem.result import Result
from planner.problem.traits import traits_of
from planner.traces.anatomy import Anatomy
from planner.traces.parts import LOOKUPS, PACKING, Part

# The phases of a plan, summed over sharding types, which a trace does not always name.
# "gradients" are those of data_parallel tables.
PHASES: Final = ("ids", "lookups", "outputs", "gradients", "sync", "fixed cost")
# A plan whose count of ids is off by more than this factor has other pooling factors.
_SAME_IDS = 1.25


class Estimate:
    """A plan and its trace. Raises `InputError` if they cannot be of the same job."""

    def __init__(self, result: Result, anatomy: Anatomy) -> None:
        self.result, self.anatomy, self.cluster = result, anatomy, result.problem.cluster
        self._refuse_another_job()
        # A trace shows phases, whichever objective the plan was made under.
        self._traits = traits_of(result.problem.with_objective("critical_path"))
        groups = self.cluster.ranks_by_group()
        in_plan = {rank: place for group in groups for place, rank in enumerate(group)}
        self._traced = [in_plan[rank] for rank in anatomy.breakdowns]

    @cached_property
    def usage(self) -> Usage:
        return usage_of(self.result.placements, self._traits, self.cluster)

    @cached_property
    def estimated(self) -> dict[str, float]:
        """The ms of each phase under the plan's own calibration."""
        return self.estimated_ms(self.cluster.calibration)

    def estimated_ms(self, calibration: Calibration | None) -> dict[str, float]:
        """Each phase under a calibration. That of lookups is the slowest traced rank's."""
        cluster = self.cluster.model_copy(update={"calibration": calibration})
        usage = usage_of(self.result.placements, self._traits, cluster)
        found = dict.fromkeys(PHASES, 0.0)
        for phase, by_rank in usage.phase_ms.items():
            name = "gradients" if phase.sharding_type == "data_parallel" else phase.activity
            found[name] += float((by_rank[self._traced] if name == "lookups" else by_rank).max())
        found["fixed cost"] = usage.fixed_ms
        # A clock cannot tell a collective's latency from the rest, so that leaves the fixed cost.
        tables = zip(self._traits, self.result.placements, strict=True)
        in_use = {(table.collection, one.sharding_type): table.sequence for table, one in tables}
        for (_, kind), sequence in in_use.items() if calibration else ():
            whole = latency_ms(cluster, kind, sequence)
            of_ids = 0.0 if kind == "data_parallel" else id_latency_ms(cluster)
            found["ids"] += of_ids
            found["gradients" if kind == "data_parallel" else "outputs"] += whole - of_ids
            found["fixed cost"] -= whole
        return found

    @cached_property
    def measured(self) -> pd.DataFrame:
        """The ms of each phase but the fixed cost.

        working: The slowest rank's lookups or packing.
        fastest, mean: Its collectives, each at its fastest instance or at its mean.
        """
        collectives, part_ms = self.anatomy.collectives, self.anatomy.part_ms
        phase = collectives.part.map(lambda part: Part(part).name)
        times = collectives[["fastest_ms", "mean_ms"]].mul(collectives.per_step, axis=0)
        sums = times.groupby(phase.mask(collectives.of_tables, "gradients")).sum()
        found = sums.reindex(PHASES[:-1], fill_value=0.0).set_axis(["fastest", "mean"], axis=1)
        # Exchanges can run side by side, and then take less than the sum of their means.
        for part in (Part.ids, Part.outputs, Part.sync):
            found.loc[part.name, "mean"] = part_ms[:, part].mean()
        working = {exchange.name: part_ms[:, part].max() for exchange, part in PACKING.items()}
        working["lookups"] = part_ms[:, LOOKUPS].sum(axis=1).max()
        return found.assign(working=pd.Series(working)).fillna(0.0)

    def frame(self) -> pd.DataFrame:
        """The phases that the plan or the trace has, with the estimate beside the measurement."""
        measured = self.measured
        columns = {
            "estimated_ms": pd.Series(self.estimated),
            "measured_ms": measured.working + measured.fastest,
            "with_waiting_ms": measured.working + measured["mean"],
        }
        found = pd.DataFrame(columns).reindex(PHASES)
        return found[found.max(axis=1) > 1e-9].rename_axis("phase").reset_index()

    def warnings(self) -> Iterator[str]:
        """Why the estimate may differ from the measurement, other than by the model's error."""
        usage = self.usage
        # FBGEMM does not check the ids of data_parallel tables, so the trace has no count of them.
        sharded = (usage.kinds.ids * ~usage.kinds.replicated)[usage.kind_of]
        planned = usage.by_rank(sharded)[self._traced].mean()
        counts = pd.Series([one.ids for one in self.anatomy.breakdowns.values()])
        seen = counts.sum(min_count=1) / len(counts)
        remedy = "Give the job's pooling factors or statistics, and its batch size."
        if np.isnan(seen):
            if not all(entry.has_pooling_factors for entry in self.result.problem.entries):
                yield f"The estimate guesses pooling factors, which this trace lacks too. {remedy}"
        elif planned and max(planned, seen) > _SAME_IDS * min(planned, seen):
            yield (
                f"A traced rank looks up {seen:,.0f} ids in a step, and the estimate is for "
                f"{planned:,.0f}. {remedy}"
            )
        estimated, measured = self.estimated, self.measured
        for phase in ("outputs", "gradients"):
            planned_too, traced_too = estimated[phase] > 0, measured.fastest[phase] > 0
            if self.cluster.world_size > 1 and planned_too != traced_too:
                having, lacking = ("plan", "trace") if planned_too else ("trace", "plan")
                what = "sharded tables" if phase == "outputs" else "data_parallel tables"
                yield (
                    f"The {having} has collectives of {what}, and the {lacking} has none. Check "
                    "that the traced job ran this plan."
                )

    def _refuse_another_job(self) -> None:
        anatomy, ranks = self.anatomy, self.cluster.job_world_size
        remedy = "Give the plan or the log of the job that was traced."
        if self.result.problem.inference:
            raise InputError("Only a plan for training can be set beside a trace. Leave it out.")
        if anatomy.world_size not in (None, ranks) or max(anatomy.ranks) >= ranks:
            traced = anatomy.world_size or f"at least {max(anatomy.ranks) + 1}"
            raise InputError(f"The plan has {ranks} rank(s), and the traced job {traced}. {remedy}")
        if anatomy.on_gpu == (self.cluster.device == "cpu"):
            raise InputError(
                f"The plan is for {self.cluster.name!r}, and the traced job ran on "
                f"{'GPUs' if anatomy.on_gpu else 'CPUs'}. {remedy}"
            )
