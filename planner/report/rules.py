"""Which of the user's rules set each field of each table."""

import pandas as pd

from constraints.rule import fields_set
from planner.result import Result


def rules_frame(result: Result) -> pd.DataFrame:
    """`set_by` is the rule's key. It is missing in plans that were stored without the keys."""
    problem = result.problem
    rows = [
        (entry.table.module, entry.table.name, field, value, keyed.key if keyed else None)
        for entry, sources in zip(problem.entries, problem.rule_sources(), strict=True)
        for field, value in fields_set(entry.rule).items()
        for keyed in [sources.get(field)]
    ]
    return pd.DataFrame(rows, columns=["module", "table", "field", "value", "set_by"], dtype=object)
