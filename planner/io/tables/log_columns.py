"""The columns of torchrec's planner log, as the fields of a table."""

import re
from collections.abc import Mapping
from typing import Any

# The field for each heading of any release, in lower case and without spaces or punctuation. Each
# counts only where no other column gives its field.
LOG_FIELDS = {
    "fqn": "name",
    "hashsize": "num_embeddings",
    "embdim": "embedding_dim",
    "embdimcwdim": "embedding_dim",
    "sumpoolingfactor": "pooling_factors",
    "weighing": "is_weighted",
}
FEATURE_COUNT = "feature_count"
# Headings so common that they have this meaning only in a file with an FQN column.
BESIDE_FQN = {"output": "sequence", "features": FEATURE_COUNT}

_WORDS = {
    "sequence": {"sequence": "true", "pooled": "false"},
    "is_weighted": {"weighted": "true", "unweighted": "false"},
}
_SHARD_WIDTH = re.compile(r"\s*\(\d+\)\s*$")


def in_our_words(field: str, cell: Any, qualified: bool) -> Mapping[str, Any]:
    """The `Table` fields that one cell gives. A `qualified` name includes its module's path."""
    if not isinstance(cell, str):
        return {field: cell}
    if field == "name" and qualified:
        module, _, name = cell.strip().rpartition(".")
        return {"name": name, "module": module}
    if field == "embedding_dim":
        return {field: _SHARD_WIDTH.sub("", cell)}
    return {field: _WORDS.get(field, {}).get(cell.strip().lower(), cell)}
