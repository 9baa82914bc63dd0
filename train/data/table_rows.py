"""The rows of CSV, TSV and Parquet tables, read a few at a time."""

import csv
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from jaxattn.errors import InputError
from jaxattn.utils.extras import require
from jaxattn.utils.terminal import quoted

from . import rows
from .formats import OnRead
from .rows import Row

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # no text holds it
_TITLE_LINES = 10  # that may stand above the header
_PARQUET_ROWS, _PARQUET_BUFFER_BYTES = 256, 2**20


def read_csv_rows(path: str, fields: Sequence[str], on_read: OnRead, *, tabs: bool) -> Iterator[Row]:
    """Each row has `fields` alone. The header is the first line that names one, and shows the delimiter."""
    csv.field_size_limit(rows.MAX_ROW_CHARACTERS)
    lines = _lines(path, on_read)
    top = list(itertools.islice(lines, _TITLE_LINES + 1))
    if not any(line.strip() for line in top) and len(top) <= _TITLE_LINES:
        return
    above, header, dialect = _find_header(path, top, fields)
    columns = {field: _column(path, header, field) for field in fields if _columns(header, field)}
    if tabs and not _has_csv_quotes(path, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    reader = csv.reader(itertools.chain(top[above:], lines), **dialect)
    line = above + 1
    try:
        for cells in reader:
            where, line = f"line {line}", above + reader.line_num + 1
            if cells == header:  # files that were joined with `cat` repeat it
                continue
            if not "".join(cells).strip():
                yield Row(where, {})
            elif len(cells) <= max(columns.values()) or "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{quoted(path)} at {where} has {len(cells)} cells, and its header has {len(header)}. "
                    f"A text that holds {dialect['delimiter']!r} or a line end must stand in double quotes."
                )
            else:
                yield Row(where, {field: cells[column] for field, column in columns.items()})
    except csv.Error as error:
        if "field limit" in str(error):
            raise rows.too_long(path, line) from error
        raise InputError(
            f"{quoted(path)} at line {line} has a double quote that is not closed, or text after one that "
            'is. Put the whole text in double quotes, and write each one inside it as "".'
        ) from error


def _lines(path: str, on_read: OnRead = lambda size: None) -> Iterator[str]:
    lines = rows.lines_of(path, rows.read_characters(path, on_read))
    return (line.removeprefix("\ufeff") + "\n" for line in lines)


def _columns(header: list[str], field: str) -> list[int]:
    return [index for index, name in enumerate(header) if name.strip().casefold() == field.casefold()]


def _column(path: str, header: list[str], field: str) -> int:
    columns = [index for index, name in enumerate(header) if name == field] or _columns(header, field)
    if len(columns) > 1:
        raise InputError(
            f"{quoted(path)} has {len(columns)} columns named {quoted(field)}. Rename the others."
        )
    return columns[0]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(path: str, top: list[str], fields: Sequence[str]) -> tuple[int, list[str], dict[str, Any]]:
    """Return the number of lines above it, its cells, and the options of `csv.reader`."""
    for above, line in enumerate(top):
        for delimiter in [x for x in _DELIMITERS if x in line] or [_NO_DELIMITER]:
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            *titles, header = (next(csv.reader([x], **dialect)) for x in top[: above + 1])
            # Below a line that is as full, a cell with the field's name is data.
            is_named = any(_columns(header, field) for field in fields)
            if is_named and all(_filled(title) < _filled(header) for title in titles):
                return above, header, dialect | {"strict": True}
    first = next((line for line in top if line.strip()), "")
    names = next(csv.reader([first], delimiter=max(_DELIMITERS, key=first.count)), [])
    raise rows.missing_field(f"The header of {quoted(path)}", fields[0], names)


def _has_csv_quotes(path: str, dialect: dict[str, Any]) -> bool:
    """Spreadsheets and pandas quote a TSV's cells. In other TSV, a quote is a character like any other."""
    try:
        for _ in csv.reader(_lines(path), **dialect):
            pass
    except csv.Error:
        return False
    return True


def read_parquet_rows(path: str, fields: Sequence[str], on_read: OnRead) -> Iterator[Row]:
    """Each row has `fields` alone, and no other column is read."""
    require("pyarrow.parquet", needed_by=f"The Parquet file {quoted(path)}")
    import pyarrow.parquet

    try:
        with open(path, "rb") as file:
            table = pyarrow.parquet.ParquetFile(
                file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            names = table.schema_arrow.names
            if not (columns := [field for field in dict.fromkeys(fields) if field in names]):
                raise rows.missing_field(quoted(path), fields[0], names)
            numbers = itertools.count(1)
            for batch in table.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False):
                on_read(os.path.getsize(path) * len(batch) // table.metadata.num_rows)
                for values in batch.to_pylist():
                    yield Row(f"row {next(numbers)}", {key: _unpadded(x) for key, x in values.items()})
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{quoted(path)} cannot be read as Parquet: {str(error).strip().rstrip('.')}. Fetch it again."
        ) from error


def _unpadded(value: Any) -> Any:
    """Parquet gives each object in a column the keys of all, with nulls for those that it never had."""
    if isinstance(value, dict):
        return {key: _unpadded(inner) for key, inner in value.items() if inner is not None}
    return list(map(_unpadded, value)) if isinstance(value, list) else value
