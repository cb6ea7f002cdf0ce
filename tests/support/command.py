"""Runs the command in this process."""

import io
import json
import shlex
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from planner.cli import run


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def shardplan(line):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = run(shlex.split(line))
    return Done(code, out.getvalue(), err.getvalue())
