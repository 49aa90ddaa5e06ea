"""Read the rows of CSV and TSV text, as programs and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any, NamedTuple

from hs_assets.conversations.columnar import plain_name
from hs_assets.conversations.conversation import InvalidRow, Rows
from hs_assets.conversations.readers.csv_records import (
    MALFORMED_ROW,
    SAMPLE_RECORDS,
    Records,
    RecordSplitter,
    fits,
    width,
)
from hs_assets.conversations.readers.hints import RowHints
from hs_assets.conversations.readers.text import BLOCK, TextStream

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 30
REPEATED_HEADER = "same as the header"
BOM = "\ufeff"
FENCE = re.compile(r"\s*(?:`{3,}|~{3,})\w*\s*")  # a Markdown fence around a pasted table


class _Score(NamedTuple):
    """How much a line looks like the header. Scores are compared field by field."""

    heads_a_known_table: bool
    known_columns: int
    heads_a_table: bool
    rows_as_wide: int
    filled_cells: int


class _Header(NamedTuple):
    score: _Score
    delimiter: str
    lines_above: int


def read_csv(stream: IO[bytes], hints: RowHints) -> Rows:
    """Yield each row with its place. The delimiter and the header are worked out from the first lines."""
    text = TextStream(stream)
    sample = io.StringIO(text.head[:BLOCK]).readlines()
    candidates = [header for delimiter in DELIMITERS for header in _possible_headers(sample, delimiter, hints)]
    if not candidates:
        return
    _, delimiter, skipped = max(candidates, key=lambda candidate: candidate.score)
    records = RecordSplitter(sample[skipped:], delimiter).records(islice(text.lines(), skipped, None), skipped + 1)
    if any(map(FENCE.fullmatch, sample[:skipped])):
        records = _between_fences(records)
    number, header = next(records)
    if isinstance(header, InvalidRow):
        raise ValueError(f"its header on line {number} is {header}")
    for name, count in Counter(map(plain_name, header)).items():
        if count > 1 and hints.is_column(name):
            raise ValueError(f"its header on line {number} has the column '{name}' twice")
    for line in _rows_above(sample[:skipped], delimiter, len(header), hints):
        yield f"line {line}", InvalidRow(MALFORMED_ROW, f"it stands above line {number}, which was taken as the header")
    for number, row in _table_rows(records, header, delimiter):
        yield f"line {number}", row


def _table_rows(records: Records, header: list[str], delimiter: str) -> Iterator[tuple[int, Any]]:
    """Yield each record below the header as a row, or as an InvalidRow."""
    names = Counter(map(plain_name, header))
    for number, cells in records:
        if isinstance(cells, InvalidRow):
            yield number, cells
        elif not width(cells):
            continue
        elif not fits(cells, width(header)):
            hint = f"it has {len(cells)} cells for {len(header)} columns; quote text that holds {delimiter!r}"
            yield number, InvalidRow(MALFORMED_ROW, hint)
        elif not _repeats_header(cells, names):
            yield number, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        elif width(header) == 1:  # one word may as well be a prompt
            yield number, InvalidRow(REPEATED_HEADER, "if it is a row, give the column another name")
        else:
            header = [cells[0].lstrip(BOM), *cells[1:]]  # joined files repeat it, perhaps in another order


def _repeats_header(cells: list[str], names: Counter[str]) -> bool:
    """Return whether the cells are the header's names, in any order."""
    first = plain_name(cells[0].lstrip(BOM))
    return first in names and Counter([first, *map(plain_name, cells[1:])]) == names


def _rows_above(lines: list[str], delimiter: str, columns: int, hints: RowHints) -> Iterator[int]:
    """Yield the numbers of the lines above the header that may be rows, since they follow another possible header."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    in_table = False
    for cells in reader:
        if in_table and width(cells) and not _is_fence(cells):
            yield reader.line_num
        in_table = in_table or (width(cells) == columns and any(map(hints.is_column, cells)))


def _possible_headers(sample: list[str], delimiter: str, hints: RowHints) -> Iterator[_Header]:
    """Yield each of the first records that may be the header of a table with this delimiter."""
    records = _sample_records(sample, delimiter)
    widest = 0
    for number, (lines_above, cells) in enumerate(records[:MAX_TITLE_ROWS]):
        known = sum(map(hints.is_column, cells))
        filled = width(cells)
        below = records[number + 1 :]
        # A title is narrower than its table. One such as "Questions" stands a blank line above a column's name.
        is_title = False
        if filled == 1 and below:
            next_lines_above, next_cells = below[0]
            is_title = next_lines_above > lines_above + 1 and hints.is_column(next_cells[0])
        if (filled > widest or known > 1 or known == filled) and not is_title:
            yield _Header(_score(cells, known, [row for _, row in below]), delimiter, lines_above)
        widest = max(widest, filled)


def _sample_records(sample: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Return the first records that are neither blank nor a fence, each with the number of lines above it."""
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    records = []
    lines_above = 0
    with suppress(csv.Error):
        for cells in islice(reader, SAMPLE_RECORDS):
            if width(cells) and not _is_fence(cells):
                records.append((lines_above, cells))
            lines_above = reader.line_num
    return records


def _score(header: list[str], known: int, rows: list[list[str]]) -> _Score:
    filled = width(header)
    needed = 2 if known > 1 else filled  # the cells that most rows must have. Prompts of one column may hold commas.
    heads_a_table = len(header) > 1 and 2 * sum(len(row) >= needed for row in rows) > len(rows)
    return _Score(
        heads_a_known_table=known > 0 and (heads_a_table or len(header) == 1),
        known_columns=known,
        heads_a_table=heads_a_table,
        rows_as_wide=sum(len(row) == len(header) for row in rows),
        filled_cells=filled,
    )


def _between_fences(records: Records) -> Records:
    """Yield the records inside a Markdown fence that is already open. Each one outside it is a bad row."""
    inside = True
    for number, cells in records:
        if isinstance(cells, list) and _is_fence(cells):
            inside = not inside
        elif inside or isinstance(cells, InvalidRow):
            yield number, cells
        elif width(cells):
            yield number, InvalidRow(MALFORMED_ROW, "it stands outside the Markdown fence; remove the fence's lines")


def _is_fence(cells: list[str]) -> bool:
    return len(cells) == 1 and bool(FENCE.fullmatch(cells[0]))
