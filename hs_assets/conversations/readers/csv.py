"""The rows of CSV and TSV text, as programs and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from hs_assets.conversations.conversation import InvalidRow, Rows
from hs_assets.conversations.formats.detect import FormatDetector
from hs_assets.conversations.formats.fields import name_of
from hs_assets.conversations.readers.csv_records import MALFORMED_ROW, Records, Splitter, fits, width
from hs_assets.conversations.readers.text import BLOCK, Text

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 30
REPEATED_HEADER = "same as the header"
BOM = "\ufeff"
FENCE = re.compile(r"\s*(?:`{3,}|~{3,})\w*\s*")  # Markdown's, around a pasted table


def read_csv(stream: IO[bytes], shapes: FormatDetector) -> Rows:
    text = Text(stream)
    sample = io.StringIO(text.head[:BLOCK]).readlines()
    candidates = [candidate for delimiter in DELIMITERS for candidate in _headers(sample, delimiter, shapes)]
    if not candidates:
        return
    _, delimiter, skipped = max(candidates, key=lambda candidate: candidate[0])
    records = Splitter(sample[skipped:], delimiter).records(islice(text.lines(), skipped, None), skipped + 1)
    if any(map(FENCE.fullmatch, sample[:skipped])):
        records = _between_fences(records)
    number, header = next(records)
    if isinstance(header, InvalidRow):
        raise ValueError(f"its header on line {number} is {header}")
    for name, count in Counter(map(name_of, header)).items():
        if count > 1 and shapes.knows(name):
            raise ValueError(f"its header on line {number} has the column '{name}' twice")
    for line in _rows_above(sample[:skipped], delimiter, len(header), shapes):
        yield f"line {line}", InvalidRow(MALFORMED_ROW, f"it stands above line {number}, which was taken as the header")
    for number, row in _table(records, header, delimiter):
        yield f"line {number}", row


def _table(records: Records, header: list[str], delimiter: str) -> Iterator[tuple[int, Any]]:
    """Yield each record below the header as a row, or as its Unusable."""
    names = Counter(map(name_of, header))
    for number, cells in records:
        if isinstance(cells, InvalidRow):
            yield number, cells
        elif not width(cells):
            continue
        elif not fits(cells, width(header)):
            hint = f"it has {len(cells)} cells for {len(header)} columns; quote text that holds {delimiter!r}"
            yield number, InvalidRow(MALFORMED_ROW, hint)
        elif not _repeats(cells, names):
            yield number, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        elif width(header) == 1:  # one word may as well be a prompt
            yield number, InvalidRow(REPEATED_HEADER, "if it is a row, give the column another name")
        else:
            header = [cells[0].lstrip(BOM), *cells[1:]]  # joined files repeat it, perhaps in another order


def _repeats(cells: list[str], names: Counter[str]) -> bool:
    """Return whether the cells are the header's names, in any order."""
    first = name_of(cells[0].lstrip(BOM))
    return first in names and Counter([first, *map(name_of, cells[1:])]) == names


def _rows_above(lines: list[str], delimiter: str, columns: int, shapes: FormatDetector) -> Iterator[int]:
    """Yield the numbers of the lines above the header that are no title: they follow what may be a header too."""
    reader, in_table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), False
    for cells in reader:
        if in_table and width(cells) and not _is_fence(cells):
            yield reader.line_num
        in_table = in_table or (width(cells) == columns and any(map(shapes.knows, cells)))


def _headers(sample: list[str], delimiter: str, shapes: FormatDetector) -> Iterator[tuple[tuple[int, ...], str, int]]:
    """Each line that may be the header: how well it fits, its delimiter, and the number of lines above it."""
    reader, records, above = csv.reader(sample, delimiter=delimiter, skipinitialspace=True), [], 0
    with suppress(csv.Error):
        for cells in islice(reader, 200):
            if width(cells) and not _is_fence(cells):
                records.append((above, cells))
            above = reader.line_num
    widest = 0
    for number, (above, cells) in enumerate(records[:MAX_TITLE_ROWS]):
        known, filled, below = sum(map(shapes.knows, cells)), width(cells), records[number + 1 :]
        # A title is narrower than its table. One such as "Questions" stands a blank line above a column's name.
        is_title = filled == 1 and any(line > above + 1 and shapes.knows(first[0]) for line, first in below[:1])
        if (filled > widest or known > 1 or known == filled) and not is_title:
            needed = 2 if known > 1 else filled  # cells in most rows. Prompts of one column may hold commas.
            is_table = len(cells) > 1 and 2 * sum(len(row) >= needed for _, row in below) > len(below)
            alike = sum(len(row) == len(cells) for _, row in below)
            yield (known > 0 and (is_table or len(cells) == 1), known, is_table, alike, filled), delimiter, above
        widest = max(widest, filled)


def _between_fences(records: Records) -> Records:
    """For records that begin below an opening fence. What follows the closing one is prose."""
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
