"""One line that says what the ranks are doing, in a terminal, a notebook or a log."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from planner.measuring.ranks import Say
from planner.report.progress import progress_stream

_SECONDS_BETWEEN_LOG_LINES = 10.0


@contextmanager
def status_line(shown: bool) -> Iterator[Say]:
    stream, redraws = progress_stream(shown)
    start, written, width = time.monotonic(), -math.inf, 0

    def say(text: str) -> None:
        nonlocal written, width
        now = time.monotonic()
        line = f"shardplan: {text}, {now - start:.0f} s"
        if redraws:
            print("\r" + line.ljust(width), end="", file=stream, flush=True)
            width = len(line)
        elif shown and now - written >= _SECONDS_BETWEEN_LOG_LINES:
            print(line, file=stream, flush=True)
            written = now

    try:
        yield say
    finally:
        if width:
            print(file=stream)
