"""Statistics that are written out, so that tests of planning need not collect any."""

import json

from planner import Statistics

# Four fifths of the ids fall in the first tenth of the rows.
SORTED = [[0.1, 0.8]]
ZIPF = [[0.002, 0.5], [0.01, 0.35], [0.05, 0.2], [0.2, 0.1], [0.5, 0.04], [1.0, 0.0]]
FEW_HOT_ROWS = [[0.002, 0.1], [0.01, 0.0], [1.0, 0.0]]
EVEN = [[1.0, 0.0]]
CACHED = {"compute_kernels": ["fused_uvm_caching"]}


def statistics_of(tables, ids_below=(), miss_rates=(), **miss_rates_by_table):
    """They bear out each table's own pooling factor."""
    document = {
        "format": "shardplan-statistics",
        "format_version": 1,
        "batches": 1,
        "features": [
            {"name": t.name, "ids": round(t.pooling_factors[0] * 100), "bags": 100, "samples": 100}
            for t in tables
        ],
        "tables": [
            {
                "name": table.name,
                "num_embeddings": table.num_embeddings,
                "feature_names": [table.name],
                "ids": 100,
                "skew": {
                    "ids_below": ids_below,
                    "miss_rates": miss_rates_by_table.get(table.name, miss_rates),
                },
            }
            for table in tables
        ],
    }
    return Statistics.from_json(json.dumps(document))


def sizes(result):
    return dict(zip(result.tables.table, result.tables.load_factor, strict=True))
