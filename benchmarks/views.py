"""Measures how long each view of a large plan takes."""

import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random

from matplotlib import pyplot as plt

from benchmarks.jobs import unlike_tables
from planner import Plan, SolveOptions, plan

_TABLES, _RANKS = 2000, 512
# Taken in turn by the tables that have rows enough for every rank.
_RULES = ("row_wise", "row_wise", "table_row_wise", "*", "column_wise|table_wise")


def large_plan(world_size: int) -> Plan:
    tables = unlike_tables(_TABLES, Random(5))
    rules = {
        table.name: _RULES[index % len(_RULES)]
        for index, table in enumerate(tables)
        if table.num_embeddings > _RANKS**2 / 8
    }
    return plan(
        tables,
        "a100-80gb",
        world_size=world_size,
        batch_size=64,
        optimizer="adagrad",
        constraints=rules,
        options=SolveOptions(effort=0.1),
    )


def measure(text: str, other: Plan, folder: Path) -> None:
    name_of_first = other.tables.table[0]
    views: dict[str, Callable[[Plan], object]] = {
        "`Plan.from_json`": lambda _: Plan.from_json(text),
        "`print(plan)`": str,
        "In a notebook": lambda loaded: loaded._repr_html_(),
        "`tables`": lambda loaded: loaded.tables,
        "`shards`": lambda loaded: loaded.shards,
        "`ranks`": lambda loaded: loaded.ranks,
        "`plot()`, saved as PNG": _draw,
        "`to_html()`": Plan.to_html,
        "`to_spreadsheet`, xlsx": lambda loaded: loaded.to_spreadsheet(folder / "plan.xlsx"),
        "`to_spreadsheet`, shards as CSV": lambda loaded: loaded.to_spreadsheet(
            folder / "shards.csv", "shards"
        ),
        "`explain`, printed": lambda loaded: str(loaded.explain(name_of_first)),
        f"`diff`, to {_RANKS * 3 // 4} ranks, printed": lambda loaded: str(loaded.diff(other)),
    }
    print("| View | Measured seconds |\n|---|--:|")
    for name, view in views.items():
        # Loaded afresh, so that no view profits from what another has cached.
        loaded, start = Plan.from_json(text), time.perf_counter()
        view(loaded)
        print(f"| {name} | {time.perf_counter() - start:.1f} |", flush=True)


def _draw(loaded: Plan) -> None:
    loaded.plot()
    plt.savefig(io.BytesIO(), format="png")
    plt.close()


def main() -> None:
    large = large_plan(_RANKS)
    print(f"{_TABLES:,} tables on {_RANKS} ranks, in {len(large.shards):,} shards\n")
    with tempfile.TemporaryDirectory() as folder:
        measure(large.to_json(), large_plan(_RANKS * 3 // 4), Path(folder))


if __name__ == "__main__":
    main()
