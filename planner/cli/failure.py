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

_CODES = (
    ((UsageError, InputError), BAD_INPUT),
    (InfeasibleError, INFEASIBLE),
    (TimeLimitError, OUT_OF_TIME),
    (KeyboardInterrupt, INTERRUPTED),
    (BaseException, OTHER),
)
_KINDS = {
    BAD_INPUT: "bad_input",
    INFEASIBLE: "infeasible",
    OUT_OF_TIME: "out_of_time",
    INTERRUPTED: "interrupted",
    OTHER: "other",
}


def exit_code_of(error: BaseException) -> int:
    return next(code for base, code in _CODES if isinstance(error, base))


def reported(error: Any, as_json: bool) -> int:
    """Prints the error, and returns its exit code."""
    code, misused = exit_code_of(error), isinstance(error, UsageError)
    message = error.format_message() if misused else str(error) or "Interrupted."
    if as_json:
        known = {"kind": _KINDS[code], "exit_code": code, "message": message}
        print_json({"error": known | _parts(error)})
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
