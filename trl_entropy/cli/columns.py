"""Builds datasets from rows of JSON values without changing any value.

An Arrow column has one type, so it would convert 7 to 7.0 next to 2.5, and cannot store 2**70. Such a column is stored
as JSON strings and decoded on access. `datasets.Json` is unsuitable: it rounds floats to ten decimals.
"""

import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from datasets import Dataset, Features, IterableDataset, Value

type AnyDataset = Dataset | IterableDataset
type Row = dict[str, Any]

# The only field of a cell that is stored as a JSON string.
_JSON_FIELD = "trl_entropy_json"


class FloatLiteral(float):
    """A float that keeps its JSON source `text`, so that `0.00001` does not become "1e-05" in a string column."""

    def __init__(self, text: str) -> None:
        self.text = text


def build_datasets(row_lists: list[list[Row]], prompt_column: str) -> list[Dataset]:
    """Build one dataset for each of `row_lists`, with column types inferred over all of them so that they match."""
    all_rows = [row for rows in row_lists for row in rows]
    encoders = {
        name: _choose_encoder([row.get(name) for row in all_rows], is_prompt=name == prompt_column)
        for name in _get_column_names(all_rows)
    }
    return [
        Dataset.from_dict({name: [encoders[name](row.get(name)) for row in rows] for name in _get_column_names(rows)})
        for rows in row_lists
    ]


def decode_json_columns(dataset: AnyDataset) -> AnyDataset:
    """Decode the JSON-encoded columns of `dataset` on access. A later `map` would store them in Arrow again."""
    if not any(_is_json_encoded(cell) for cell in get_first_row(dataset).values()):
        return dataset
    if isinstance(dataset, Dataset):
        return dataset.with_transform(_decode_batch)
    return dataset.map(lambda row: {name: _decode_cell(cell) for name, cell in row.items()})


def convert_numbers_to_strings(dataset: AnyDataset, column: str) -> AnyDataset:
    """Format the numbers in `column` as plain decimals, because math-verify parses the `e` of `1e-05` as a constant."""
    feature = (dataset.features or {}).get(column)
    if feature == Value("string"):
        return dataset
    if feature == Value("float32"):
        # Cast through a string: a direct cast would turn 0.1 into 0.10000000149.
        dataset = dataset.cast_column(column, Value("string")).cast_column(column, Value("float64"))
    features = dataset.features and Features(dataset.features | {column: Value("string")})

    def format_cell(cell: Any) -> Row:
        value = _decode_cell(cell)
        return {column: format(Decimal(repr(value)), "f") if type(value) in (int, float) else value}

    return dataset.map(format_cell, input_columns=column, features=features)


def get_first_row(dataset: AnyDataset) -> Row:
    """Return the first row of `dataset`, or `{}` if it is empty."""
    return next(iter(dataset), {})


def iterate_nested_values(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield `(key path, value)` for `value` and everything nested in it. All items of a list have the key "[]"."""
    yield path, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from iterate_nested_values(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from iterate_nested_values(item, (*path, "[]"))


def _get_column_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _choose_encoder(values: list[Any], is_prompt: bool) -> Callable[[Any], Any]:
    """Return the function that converts each of a column's `values` to a form that Arrow stores without loss."""
    if any(isinstance(value, str) for value in values):
        return _encode_as_string
    if is_prompt or _is_arrow_compatible(values):
        return lambda value: value
    return lambda value: {_JSON_FIELD: json.dumps(value)}


def _is_arrow_compatible(values: list[Any]) -> bool:
    """Return whether each field has one type across `values`, and each integer fits in 64 bits."""
    types: dict[tuple[str, ...], type] = {}
    for path, value in iterate_nested_values(values):
        if value is not None and types.setdefault(path, type(value)) is not type(value):
            return False
        if isinstance(value, int) and value.bit_length() > 63:
            return False
    return True


def _encode_as_string(value: Any) -> Any:
    """Return the JSON literal of a numeric or boolean `value`, and any other `value` unchanged."""
    if isinstance(value, FloatLiteral):
        return value.text
    return json.dumps(value) if isinstance(value, int) else value


def _is_json_encoded(cell: Any) -> bool:
    return isinstance(cell, dict) and _JSON_FIELD in cell


def _decode_cell(cell: Any) -> Any:
    return json.loads(cell[_JSON_FIELD]) if _is_json_encoded(cell) else cell


def _decode_batch(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {name: [_decode_cell(cell) for cell in cells] for name, cells in batch.items()}
