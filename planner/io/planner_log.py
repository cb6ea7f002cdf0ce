"""Reads the "Planner Statistics" of torchrec's planner or ours, from amid a job's output."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from constraints.errors import InputError, some_of
from constraints.files.document import SUFFIXES
from constraints.files.error_list import ErrorList, validated
from constraints.files.text import read_text
from constraints.matching import qualified
from constraints.rule import Rule
from constraints.vocabulary import KERNELS, OPTIMIZERS
from planner.io.drop_in_log import headlines_in
from planner.io.logged_plan import TITLE, TYPES, UNKNOWN, Logged, LoggedJob, PlannerLog
from planner.io.tables.csv import has_header
from planner.io.tables.rows import RowReader
from planner.problem.problem import MOST_RANKS
from planner.problem.table import Table, states_pooling_factors

_MOST_MIB = 512
_LOG_SUFFIXES = (".log", ".out", ".err")
_OTHER_SUFFIXES = (*SUFFIXES, ".xlsx", ".xlsm", ".parquet", ".pq")
_GIB = 2**30
# The log rounds sizes to three decimals of a GiB.
_ROUNDING_BYTES = _GIB // 1000
_PLAIN_SHARDERS = (
    "EmbeddingBagCollectionSharder",
    "EmbeddingCollectionSharder",
    "NoneType",
    "plain",
)
_MARK = re.compile(rf"#\s+({TITLE}|FQN\s+Sharding\s+Compute Kernel)")
# Each line is framed by hashes. A logger or a launcher may put anything around them.
_FRAMED = re.compile(r"#\s((?:[^#]|(?<=\S)#)*)\s(?=#)")
_GAP = re.compile(r"\s{3,}|\t")
_NUMBER = r"(\d{1,15}(?:\.\d+)?)"
_NO_REPORT = (
    "no 'Planner Statistics' with a table of parameters. torchrec logs them at the level INFO, on "
    "the rank that plans, unless debug=False: call logging.getLogger().setLevel('INFO') first."
)

_Line = tuple[int, str]


def log_in(path: str | os.PathLike[str]) -> PlannerLog | None:
    """Reads the file as a planner's log, or returns None if it is of another kind.

    A pipe can be read only once, so it is left alone.
    """
    source = os.fspath(path)
    if source.lower().endswith(_OTHER_SUFFIXES) or not os.path.isfile(source):
        return None
    named_so = Path(source).suffix.lower() in _LOG_SUFFIXES
    try:
        text = read_text(source, _MOST_MIB)
    except InputError:
        if named_so:
            raise
        return None
    is_log = _MARK.search(text) or (named_so and not has_header(text))
    return _parsed(source, text) if is_log else None


def read_log(path: str | os.PathLike[str]) -> PlannerLog:
    return _parsed(os.fspath(path), read_text(path, _MOST_MIB))


def _parsed(source: str, text: str) -> PlannerLog:
    framed = enumerate(map(_FRAMED.findall, text.split("\n" if "\n" in text else "\r")), 1)
    lines = [(number, max(found, key=len).strip()) for number, found in framed if found]
    # Start at the last title. Even if ranks write at once, all lines of that report follow it.
    start = max((index for index, (_, line) in enumerate(lines) if line == TITLE), default=0)
    earlier, lines = lines[:start], lines[start:]
    own = headlines_in(f"{source}: line {lines[0][0]}", [s for _, s in lines]) if lines else None
    job, shared = own or (_torchrecs_job(lines), {})
    with ErrorList(source) as errors:
        records = _records(source, lines, errors)
        warnings = list(_gaps(lines, records, errors))
        if errors:
            raise errors.error()
        records = {place: shared | record for place, record in records.items()}
        rows = list(_rows(records, _has_only_fp16(lines, records), errors))
    if not own and all(set(row.table.pooling_factors) == {1.0} for row in rows):
        rows = [row._replace(table=_with_unknown_pooling(row.table)) for row in rows]
    known = {line for _, line in lines}
    if any(line not in known for _, line in earlier if _is_row(line) or "Batch Size:" in line):
        warnings.append(f"The log holds several plans. Read the last, from line {lines[0][0]}.")
    assumptions = _assumptions(rows, records, by_shardplan=bool(own))
    return PlannerLog(source, rows, *job, tuple(warnings), [*warnings, *assumptions], bool(own))


def _torchrecs_job(lines: Sequence[_Line]) -> LoggedJob:
    ranks = [int(found[1]) + 1 for found in _matches(lines, r"(\d{1,5})\s+[\d.]+ \(\d+%\)\s.*")]
    sizes = {
        "world_size": max(ranks, default=None) or _first(lines, r"World Size: (\d{1,9})"),
        "batch_size": _first(lines, r"Batch Size: (\d{1,15})"),
    }
    stated = {name: int(size) for name, size in sizes.items() if size}
    seconds = _first(lines, rf"--- Evaluated .* ran for {_NUMBER}s ---")
    return LoggedJob(stated, *_memory(lines), seconds)


def _is_row(line: str) -> bool:
    cells = _GAP.split(line, 2)
    return len(cells) > 2 and cells[1] in TYPES


def _with_unknown_pooling(table: Table) -> Table:
    """The table with a single pooling factor unset, since 1 is only torchrec's default.

    Several ones must stay, since they count the features.
    """
    if len(table.pooling_factors) > 1:
        return table
    return Table(**table.model_dump(exclude_unset=True, exclude={"pooling_factors"}))


def _records(source: str, lines: Sequence[_Line], errors: ErrorList) -> dict[str, dict[str, str]]:
    """Each table's cells by heading, keyed by the place of its line, such as `line 12`."""
    at, header = next(((n, _GAP.split(s)) for n, s in lines if s.startswith("FQN")), (0, []))
    if not header:
        raise InputError(f"{source}: {_NO_REPORT}")
    if not {"Sharding", "Compute Kernel", "Hash Size", "Ranks"} <= set(header):
        raise InputError(
            f"{source}: line {at}: these are not the columns of torchrec's planner. Give the log "
            "as it was written, with its spacing and its long lines whole."
        )
    records: dict[str, dict[str, str]] = {}
    first: dict[str, _Line] = {}
    for number, line in lines:
        if not _is_row(line):
            continue
        cells, place = _GAP.split(line), f"line {number}"
        seen_at, seen = first.setdefault(cells[0], (number, line))
        if len(cells) != len(header):
            errors.add(place, f"{len(cells)} cells under {len(header)} headings. Restore the line.")
        elif seen != line:
            cause = f"{cells[0]!r:.80} differs on line {seen_at}. Keep the lines of one plan."
            errors.add(place, cause)
        elif seen_at == number:
            records[place] = dict(zip(header, cells, strict=True))
    return records


def _gaps(
    lines: Sequence[_Line], records: dict[str, dict[str, str]], errors: ErrorList
) -> Iterator[str]:
    """Checks the listed tables against the log's own count. Yields a warning if it has none.

    Log collectors drop and cut lines. A count that differs is added to `errors`.
    """
    listed = Counter(record["Compute Kernel"] for record in records.values())
    counted = {found[1]: int(found[2]) for found in _matches(lines, r"([a-z_]+): (\d{1,9})")}
    if not counted:
        yield "The log ends before its count of tables, so some may be missing. Check their number."
    elif not errors and any(listed[kernel] != count for kernel, count in counted.items()):
        errors.add(
            f"line {lines[0][0]}",
            f"this report counts {sum(counted.values())} tables, and lists {listed.total()}. "
            "Give the log of one rank, with no lines lost or cut.",
        )


def _rows(
    records: dict[str, dict[str, str]], only_fp16: bool, errors: ErrorList
) -> Iterator[Logged]:
    reader = RowReader(errors)
    header = list(next(iter(records.values()), ()))
    if header:
        # A blank cell gives a table's default, which for pooling factors means unknown.
        grid = (
            (at, [None if set(cell) <= {UNKNOWN, "|"} else cell for cell in record.values()])
            for at, record in records.items()
        )
        reader.add_grid("", header, grid)
    tables, _ = reader.tables(".")
    if errors:
        return
    for table, (place, record) in zip(tables, records.items(), strict=True):
        try:
            yield _logged(table, place, record, only_fp16)
        except ValueError as error:
            errors.add(place, f"{error}. Give the line as torchrec wrote it.")


def _logged(table: Table, place: str, record: dict[str, str], only_fp16: bool) -> Logged:
    features, settings = len(table.pooling_factors), dict[str, Any]()
    if (unknown := record.get("Pooling Factors", "").count(UNKNOWN)) > 1:
        # Only a rule can count features without stating their pooling factors.
        features, settings["num_poolings"] = unknown, (1.0,) * unknown
    cell = record.get("Sum Num Poolings") or record.get("Num Poolings", "n/a")
    poolings = features if cell == "n/a" else float(cell)
    if poolings and poolings != features:
        settings["num_poolings"] = (poolings / features,) * max(unknown, 1)
        if "Num Indices" in record:
            factors = (float(record["Num Indices"]) / poolings,) * features
            table = table.model_copy(update={"pooling_factors": factors})
    if record.get("Cache Load Factor", "None") != "None":
        settings["cache_params"] = {"load_factor": float(record["Cache Load Factor"])}
    if record.get("Batch Sizes", "n/a") != "n/a":
        runs = (run.partition("*") for run in record["Batch Sizes"].split(","))
        sizes = [[int(size)] * min(int(count or 1), features) for size, _, count in runs]
        settings["batch_sizes"] = [size for run in sizes for size in run]
    rule, faults = validated(Rule, settings)
    if rule is None:
        raise ValueError(faults[0].rstrip("."))
    storage = next((cell for name, cell in record.items() if name.startswith("Storage")), "")
    stored = sum(map(float, re.findall(rf"{_NUMBER} GB", storage))) * _GIB
    as_fp32 = 4 * table.num_embeddings * table.embedding_dim
    if only_fp16 or (storage and stored + 2 * _ROUNDING_BYTES < as_fp32):
        table = table.model_copy(update={"dtype": "fp16"})
    width = re.search(r"\(([1-9]\d*)\)", record.get("Emb Dim (CW Dim)", ""))
    kind, kernel = TYPES[record["Sharding"]], record["Compute Kernel"]
    shard_width = int(width[1]) if width else table.embedding_dim
    optimizer = next((name for name in OPTIMIZERS if name == record.get("Optimizer")), None)
    ranks = _ranks(record["Ranks"])
    frozen, own_init = (record.get(heading) == "yes" for heading in ("Frozen", "Own Init"))
    return Logged(table, place, kind, kernel, ranks, shard_width, rule, optimizer, frozen, own_init)


def _ranks(cell: str) -> tuple[int, ...]:
    if cell == "None":
        return ()
    runs = [re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", run) for run in cell.split(",")]
    spans = [range(int(run[1]), int(run[2] or run[1]) + 1) if run else range(0) for run in runs]
    if not all(spans) or max(span.stop for span in spans) > MOST_RANKS:
        raise ValueError(f"{cell!r:.60} are no ranks")
    return tuple(rank for span in spans for rank in span)


def _has_only_fp16(lines: Sequence[_Line], records: dict[str, dict[str, str]]) -> bool:
    """Whether the log's total of weights shows that all tables are fp16.

    Newer releases log that total. A table's own size includes optimizer state, which can hide its
    dtype.
    """
    texts = [line for _, line in lines]
    if "Compute Kernels Embedding Weights:" not in texts:
        return False
    sizes: dict[str, float] = {}
    after = lines[texts.index("Compute Kernels Embedding Weights:") :]
    for found in _matches(after, rf"([a-z_]+): {_NUMBER} GB"):
        sizes.setdefault(found[1], float(found[2]) * _GIB)
    shapes = (f"{one['Hash Size']} {one.get('Emb Dim (CW Dim)')}" for one in records.values())
    found_shapes = filter(None, (re.match(r"(\d{1,15}) (\d{1,9})", shape) for shape in shapes))
    as_fp16, slack = sum(2 * int(s[1]) * int(s[2]) for s in found_shapes), _ROUNDING_BYTES
    return abs(sum(sizes.values()) - as_fp16) <= slack * len(sizes) < as_fp16 / 2


def _assumptions(
    rows: Sequence[Logged], records: dict[str, dict[str, str]], by_shardplan: bool
) -> Iterator[str]:
    """Warnings about what the log leaves open about its tables, and what was assumed."""
    if not by_shardplan:
        yield (
            "The log gives no table's pooling or dtype. Assumed sum, and fp32 unless its sizes "
            "show fp16. Row shards can compute a mean wrongly, so plan from the model before you "
            "train."
        )
    kernels = (*KERNELS, "quant") if by_shardplan else KERNELS
    found: dict[str, list[str]] = {}
    for row, record in zip(rows, records.values(), strict=True):
        applies = {
            "A logged pooling factor of 1 is also torchrec's default. If it is wrong, give "
            "statistics or a rule's pooling_factors": set(row.table.pooling_factors) == {1.0}
            and states_pooling_factors(row.table)
            and not by_shardplan,
            "Planned as plain tables for training, though the log names another kernel or "
            "sharder": row.kernel not in kernels
            or record.get("Sharder", "NoneType") not in _PLAIN_SHARDERS,
        }
        for text in (text for text, holds in applies.items() if holds):
            found.setdefault(text, []).append(qualified(row.table.module, row.table.name))
    yield from (f"{text}: {some_of(labels)}." for text, labels in found.items())


def _matches(lines: Sequence[_Line], pattern: str) -> Iterator[re.Match[str]]:
    return filter(None, (re.fullmatch(pattern, line) for _, line in lines))


def _first(lines: Sequence[_Line], pattern: str) -> float | None:
    return next((float(found[1]) for found in _matches(lines, pattern)), None)


def _memory(lines: Sequence[_Line]) -> tuple[int | None, int | None]:
    """A device's bytes, and its reserve, which includes the dense model and the batches.

    Sizes are recognised by their form, since lines of other ranks can part them from their titles.
    """
    reserved = _first(lines, rf"HBM: {_NUMBER} GB")
    pairs = _matches(lines, rf"HBM: {_NUMBER} GB, DDR: {_NUMBER} GB")
    # The usable memory is the pair with the most DDR, since that has all of the host's.
    sizes = [hbm for _, hbm in sorted({(float(pair[2]), float(pair[1])) for pair in pairs})]
    if reserved is None or not sizes:
        return None, None
    *others, usable = sizes
    return round((reserved + usable) * _GIB), round((reserved + sum(others)) * _GIB)
