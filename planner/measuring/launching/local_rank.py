"""The program of one local rank. It reads its task from, and reports to, its working folder."""

import os
import pickle
import threading
import traceback
from pathlib import Path

from constraints.errors import PlanningError

_TRACEBACK_FRAMES = 4


def main() -> None:
    rank = int(os.environ["RANK"])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        task, device = pickle.loads(Path("task").read_bytes())
        from planner.runtime.timing.group import joined

        with joined(device, Path("store").absolute().as_uri()) as ranks:
            value = task(ranks, _say if rank == 0 else lambda _: None)
            if rank == 0:
                Path("result").write_bytes(pickle.dumps(value))
    except Exception as error:
        report = error
        if not isinstance(error, PlanningError):
            trace = traceback.format_exc(-_TRACEBACK_FRAMES).rstrip()
            report = PlanningError(f"Rank {rank} failed.\n{trace}")
        Path(f"{rank}.draft").write_bytes(pickle.dumps(report))
        os.replace(f"{rank}.draft", f"{rank}.error")
        os._exit(1)
    os._exit(0)


def _say(text: str) -> None:
    with open("progress", "a", encoding="utf-8") as file:
        file.write(text + "\n")


def _end_with_parent() -> None:
    """Exit when the parent does. Its pipe to stdin closes however it ends, even if killed."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    main()
