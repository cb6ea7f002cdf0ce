"""Executes the notebooks that it is given, each in a fresh kernel, and saves their outputs."""

import sys
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient


def executed(path: Path) -> Any:
    """Raises if a cell does. Without timestamps, only outputs that changed show in a diff."""
    notebook = nbformat.read(path, as_version=4)
    place = {"metadata": {"path": str(path.parent)}}
    client = NotebookClient(notebook, resources=place, record_timing=False, coalesce_streams=True)
    return client.execute()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        nbformat.write(executed(Path(name)), name)
