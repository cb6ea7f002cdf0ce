"""Reads tables from YAML or JSON: a list, a mapping by name, or what pandas writes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from constraints.errors import some_of
from constraints.files.error_list import ErrorList
from constraints.files.node import Node
from planner.io.tables.rows import Cell, Row, RowReader, doubts, field_of, required_in
from planner.problem.table import Table

FREE_PREFIX = "x-"

_LISTS = ("pooling_factors", "feature_names")
_EXAMPLE = "{name: user, num_embeddings: 40M, embedding_dim: 128}"


def read_tables_document(root: Node, errors: ErrorList) -> tuple[list[Table], list[str]]:
    """Reads the tables of a whole file, with warnings. They may lie under a `tables` key."""
    free = {key: node for key, node in root.mapping.items() if key.startswith(FREE_PREFIX)}
    rest = {key: node for key, node in root.mapping.items() if key not in free}
    if "tables" in rest and not is_table(rest["tables"]):
        inner = rest.pop("tables")
        unused = [key for key in rest if key != "$schema"]
        for key in filter(lambda key: is_table(rest[key]), unused):
            errors.add(rest[key], f"{key!r:.60} is a table outside 'tables'. Indent it.")
    else:
        inner = replace(root, value=rest) if free else root
        unused = [key for key, node in free.items() if required_in(node.mapping) > 1]
    tables, warnings = tables_of(inner, errors)
    return tables, [
        *warnings,
        f"These keys were not used: {some_of(unused, 8)}.",
    ] if unused else warnings


def tables_of(node: Node, errors: ErrorList) -> tuple[list[Table], list[str]]:
    reader = RowReader(errors)
    for record in _records(node, errors):
        if isinstance(record.value, dict):
            _add(reader, record)
        elif not record.is_null:
            errors.add(record, f"expected a table's fields, as in {_EXAMPLE}.")
    return reader.tables(".")


def is_table(node: Node) -> bool:
    return any(
        field_of(key) in ("num_embeddings", "embedding_dim") and isinstance(value.value, str)
        for key, value in node.mapping.items()
    )


def _records(node: Node, errors: ErrorList) -> Iterator[Node]:
    """Yields a node for each table, whichever of the known layouts the document has."""
    top = node.mapping
    if isinstance(node.value, list):
        first = node.value[0] if node.value else node
        headed = isinstance(first.value, list) and required_in(_texts(first))
        yield from _with_headings(first, node.value[1:], errors) if headed else node.value
    elif isinstance(node.value, str) or is_table(node):
        yield node
    elif "data" in top and isinstance(top["data"].value, list):
        # pandas' "split", and its "table".
        rows = _items(top["data"])
        records = list(_with_headings(top["columns"], rows, errors)) if "columns" in top else rows
        labels = _items(top["index"]) if "index" in top else []
        if len(labels) == len(records) and not _counts([label.text for label in labels]):
            records = list(map(_named, records, labels))
        yield from records
    elif sum(required_in([key]) for key in top if not is_table(top[key])) > 1:
        yield from _from_columns(top, errors)
    else:
        for key, record in top.items():
            own = next((n for k, n in record.mapping.items() if field_of(k) == "name"), None)
            # pandas' "index" labels rows by number.
            if own and own.text != key and not key.isdecimal():
                errors.add(own, f"differs from the table's key, {key!r:.60}. Keep one.", "name")
            if record.is_null:
                errors.add(record, f"{key!r:.60} has no fields. Indent them under it.")
            yield _named(record, replace(record, value=key, quoted=True))


def _with_headings(header: Node, rows: list[Node], errors: ErrorList) -> Iterator[Node]:
    """Yields each row, a list of values, as a mapping by the headings of `header`."""
    headings = _texts(header)
    for index, cause in doubts(headings):
        if headings.count(headings[index]) > 1:
            errors.add(_items(header)[index], cause)
    for row in rows:
        if len(_items(row)) == len(headings):
            yield replace(row, value=dict(zip(headings, _items(row), strict=True)))
        else:
            errors.add(row, f"expected a list of {len(headings)} values, one for each column.")


def _from_columns(columns: dict[str, Node], errors: ErrorList) -> Iterator[Node]:
    """Yields a mapping for each table, from a document that is laid out by columns.

    Each column is a list or, as pandas writes by default, a mapping by row label.
    """
    rows: dict[str, dict[str, Node]] = {}
    length = max(len(_items(column)) for column in columns.values())
    for heading, column in columns.items():
        listed = {str(index): item for index, item in enumerate(_items(column))}
        if not column.mapping and (len(listed) < length or isinstance(column.value, str)):
            errors.add(column, "expected one value for each table.", repr(heading))
        for label, item in (column.mapping or listed).items():
            rows.setdefault(label, {})[heading] = item
    numbered = _counts(list(rows))
    for label, fields in rows.items():
        record = replace(next(iter(fields.values())), value=fields)
        yield record if numbered else _named(record, replace(record, value=label, quoted=True))


def _named(record: Node, name: Node) -> Node:
    if not isinstance(record.value, dict) or "name" in map(field_of, record.value):
        return record
    return replace(record, value={"name": name, **record.value})


def _add(reader: RowReader, record: Node) -> None:
    keys = list(record.mapping)
    for index, cause in doubts(keys, "key"):
        reader.errors.add(record.mapping[keys[index]], cause)
    found = {}
    for key, node in record.mapping.items():
        if name := field_of(key):
            found[name] = Cell(node, _value(name, node), name)
        else:
            reader.unused[key] = None
    if not keys or not all(node.is_null for node in record.mapping.values()):
        reader.add(Row(record, found or {"name": Cell(record, None)}))


def _value(name: str, node: Node) -> Any:
    if isinstance(node.value, list) and name in _LISTS:
        texts = [item.text for item in node.value]
        return ValueError("expected a list of plain values.") if None in texts else texts
    if not isinstance(node.value, str):
        return ValueError("expected one value, not a list or a mapping.")
    if name == "num_embeddings" and re.fullmatch(r"[1-9]\d{0,2}\.000", node.value):
        return ValueError(f"{node.value!r} is ambiguous. Write it with no point.")
    if name == "name" and node.is_null and node.value:
        return ValueError(f"is {node.value}, which means no value. Quote it if it is the name.")
    return node.text


def _items(node: Node) -> list[Node]:
    return node.value if isinstance(node.value, list) else []


def _texts(node: Node) -> list[str]:
    return [item.text or "" for item in _items(node)]


def _counts(labels: list[Any]) -> bool:
    """Whether the labels are pandas' default ones (0, 1, 2 and so on), and so are not names."""
    return labels == [str(index) for index in range(len(labels))]
