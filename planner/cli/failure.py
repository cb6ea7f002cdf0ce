"""Exit codes, and errors as text or JSON."""

import sys
from typing import Any

import typer

from constraints.errors import InfeasibleError, InputError, TimeLimitError
from planner.cli.output import print_json

OTHER, BAD_INPUT, INFEASIBLE, OUT_OF_TIME, DOES_NOT_HOLD = 1, 2, 3, 4, 5
# As a shell reports the two signals.
INTERRUPTED, CLOSED_PIPE = 130, 141

# typer does not export it, and its home differs between releases.
UsageError: Any = typer.BadParameter.__base__

_KINDS = (
    (UsageError, "bad_input", BAD_INPUT),
    (InputError, "bad_input", BAD_INPUT),
    (InfeasibleError, "infeasible", INFEASIBLE),
    (TimeLimitError, "out_of_time", OUT_OF_TIME),
    (KeyboardInterrupt, "interrupted", INTERRUPTED),
    (BaseException, "other", OTHER),
)


def reported(error: Any, as_json: bool) -> int:
    """Prints the error, and returns its exit code."""
    kind, code = next((kind, code) for base, kind, code in _KINDS if isinstance(error, base))
    misused = isinstance(error, UsageError)
    message = error.format_message() if misused else str(error) or "Interrupted."
    if as_json:
        print_json({"error": {"kind": kind, "exit_code": code, "message": message} | _parts(error)})
    elif misused:
        error.show()
    elif code == INTERRUPTED:
        print(message, file=sys.stderr)
    else:
        from planner.report.wording import printable

        print("\n".join(map(printable, f"Error: {message}".split("\n"))), file=sys.stderr)
    return code


def _parts(error: BaseException) -> dict[str, Any]:
    if not isinstance(error, InfeasibleError):
        return {}
    return {
        "conflicts": [{"text": one, **vars(one)} for one in error.conflicts],
        "fixes": [{"text": one, "arguments": one.arguments} for one in error.fixes],
        "minimal": error.minimal,
    }
