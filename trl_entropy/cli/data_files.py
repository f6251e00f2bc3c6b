"""Reads JSON and CSV files into rows without type inference.

The loaders of `datasets` convert `007` to 7, `NA` to null and a quoted date to a datetime, and treat the first cell of
a row with too many cells as an index.
"""

import csv
import io
import json
import logging
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .columns import FloatLiteral, Row, iterate_nested_values
from .errors import UserError, reraise_as_user_error

logger = logging.getLogger(__name__)

TEXT_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")
# Arrow and `datasets` fail at a nesting depth of about 60.
_MAX_DEPTH = 32
_DEPTH_ERROR = f"nests lists or objects too deeply. The limit is {_MAX_DEPTH} levels."
_JSON_FORMAT_HINT = 'Write one object per line, such as {"prompt": "..."}.'


def read_rows(path: Path, prompt_column: str) -> list[Row]:
    """Read the rows of the JSON or CSV file `path`. A CSV header is the first line that contains `prompt_column`."""
    with (
        reraise_as_user_error(OSError, prefix=f"Cannot read {path}:"),
        reraise_as_user_error(UnicodeDecodeError, prefix=f"{path} is not UTF-8 text. Save it as UTF-8:"),
    ):
        text = path.read_text(encoding="utf-8-sig")
    is_json = path.suffix.lower() in (".json", ".jsonl")
    rows = list(_parse_json_rows(path, text) if is_json else _parse_csv_rows(path, text, prompt_column))
    if not rows:
        raise UserError(f"{path} has no rows. It needs one row for each prompt.")
    return rows


def _parse_json_rows(path: Path, text: str) -> Iterator[Row]:
    """Yield the rows of `text`, which is either one JSON array or JSON Lines. `path` appears in error messages."""
    if text.lstrip().startswith("["):
        for number, row in enumerate(_parse_json(text, path), start=1):
            yield _validate_json_row(row, f"{path}, item {number}")
        return
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield _validate_json_row(_parse_json(line, path, number), f"{path}, line {number}")


def _parse_json(text: str, path: Path, line_number: int | None = None) -> Any:
    """Decode `text`, which is line `line_number` of `path`, or the whole file if `line_number` is `None`."""
    location = f"{path}, line {line_number}" if line_number else str(path)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        location = f"{path}, line {line_number or error.lineno}, column {error.colno}"
        raise UserError(f"{location}: {error.msg}. {_JSON_FORMAT_HINT}") from None
    except RecursionError:
        raise UserError(f"{location} {_DEPTH_ERROR}") from None
    except ValueError as error:  # A duplicate key, or an integer above Python's digit limit.
        raise UserError(f"{location}: {error}") from None


def _build_unique_key_dict(pairs: list[tuple[str, Any]]) -> Row:
    """Build a dict from `pairs`, and raise `ValueError` on a duplicate key."""
    row = dict(pairs)
    if len(row) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object sets `{key}` twice. Remove one.")
    return row


_DECODER = json.JSONDecoder(
    parse_float=FloatLiteral, parse_constant=FloatLiteral, object_pairs_hook=_build_unique_key_dict
)


def _validate_json_row(row: Any, location: str) -> Row:
    """Return `row`, or raise `UserError` naming `location` if it is not an object or is nested too deeply."""
    if not isinstance(row, dict):
        raise UserError(f"{location} is not a JSON object. {_JSON_FORMAT_HINT}")
    if any(len(keys) > _MAX_DEPTH for keys, _ in iterate_nested_values(row)):
        raise UserError(f"{location} {_DEPTH_ERROR}")
    return row


class _CsvHeader(NamedTuple):
    line_index: int
    delimiter: str
    skip_initial_space: bool  # true for a header such as `prompt, answer`
    names: list[str]


def _parse_csv_rows(path: Path, text: str, prompt_column: str) -> Iterator[Row]:
    """Yield the rows below the header of the CSV `text`, skipping blank rows and repeated headers."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    header = _find_header(path, lines, prompt_column)
    for number, line in enumerate(lines[: header.line_index], start=1):
        if line.replace(header.delimiter, "").strip():
            logger.warning("%s: skipped line %d, which is above the header.", path, number)
    table_lines = lines[header.line_index :]
    reader = csv.reader(
        table_lines, delimiter=header.delimiter, skipinitialspace=header.skip_initial_space, strict=True
    )
    try:
        header_cells = [cell.strip() for cell in next(reader)]
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            # Concatenated files repeat their header.
            if any(stripped) and stripped != header_cells:
                yield _build_csv_row(header, cells, f"{path}, line {header.line_index + reader.line_num}")
    except csv.Error as error:
        location = f"{path}, line {header.line_index + reader.line_num}"
        raise UserError(f"{location}: {error}. Close each quote, and double those in text.") from None


def _build_csv_row(header: _CsvHeader, cells: list[str], location: str) -> Row:
    """Map the column names of `header` to `cells`, or raise `UserError` naming `location` if the counts differ."""
    last_column_index = max(index for index, name in enumerate(header.names) if name)
    if len(cells) <= last_column_index or any(cell.strip() for cell in cells[last_column_index + 1 :]):
        raise UserError(
            f"{location} has {len(cells)} cells, but the header has {last_column_index + 1}. "
            f"Give each row every column, and put text that contains {header.delimiter!r} in double quotes."
        )
    return {name: cell for name, cell in zip(header.names, cells, strict=False) if name}


def _find_header(path: Path, lines: list[str], prompt_column: str) -> _CsvHeader:
    """Return the first of the first ten non-blank `lines` that has a `prompt_column` cell under some delimiter.

    `csv.Sniffer` cannot detect the delimiter: it fails on a title row, and on a single column of sentences.
    """
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    nonblank_indices = islice((index for index, line in enumerate(lines) if line.strip()), 10)
    candidates = [_parse_header(lines, index, delimiter) for index in nonblank_indices for delimiter in delimiters]
    if not candidates:
        raise UserError(f"{path} is empty. It needs a header, and one row for each prompt.")
    # If `prompt_column` matches only after lowercasing, as with `Prompt`, all column names are lowercased.
    lowercase_candidates = [header._replace(names=[name.lower() for name in header.names]) for header in candidates]
    header = next((header for header in candidates + lowercase_candidates if prompt_column in header.names), None)
    if header is None:
        columns = max((candidate.names for candidate in candidates[: len(delimiters)]), key=len)
        raise build_missing_column_error(str(path), prompt_column, columns)
    for name in filter(None, header.names):
        if header.names.count(name) > 1:
            raise UserError(f"{path} has two columns named `{name}`. Rename one.")
    return header


def _parse_header(lines: list[str], index: int, delimiter: str) -> _CsvHeader:
    """Parse `lines[index]` as a header with `delimiter`."""
    # The slice allows a quoted column name to span several lines.
    names = next(csv.reader(lines[index : index + 10], delimiter=delimiter, skipinitialspace=True))
    _, *later_cells = next(csv.reader([lines[index]], delimiter=delimiter))
    has_leading_space = [cell.startswith(" ") for cell in later_cells if cell]
    return _CsvHeader(
        index, delimiter, any(has_leading_space) and all(has_leading_space), [name.strip() for name in names]
    )


def build_missing_column_error(source: str, prompt_column: str, columns: list[str]) -> UserError:
    return UserError(
        f"There is no `{prompt_column}` column in {source}. Its columns are: {', '.join(columns)}. "
        "Set `prompt_column` to the column that contains the prompts."
    )
