"""Settings of the search."""

from typing import Any

from pydantic import Field

from constraints.schema import Declared


class SolveOptions(Declared):
    """How hard to search.

    time_limit: A safety cap in seconds. A plan that it cuts short carries a warning.
    gap: Stop once the plan is proven within this share of the best.
    effort: Scales the search's budget, which counts work, so that it repeats exactly.
    seed: Seeds the search.
    workers: CP-SAT threads. More than one gives up repeatability.
    solver: CP-SAT parameters by name.
    """

    time_limit: float = Field(default=300.0, gt=0)
    gap: float = Field(default=0.001, ge=0, lt=1)
    effort: float = Field(default=1.0, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**31)
    workers: int = Field(default=1, ge=1, le=1024)
    solver: dict[str, bool | int | float | str] = Field(default_factory=dict)

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**fields)
