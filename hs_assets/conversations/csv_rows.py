"""The rows of CSV and TSV text, as programs and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from hs_assets.conversations.conversation import MAX_ROW_SIZE, TOO_LARGE, Rows, Unusable
from hs_assets.conversations.fields import name_of
from hs_assets.conversations.shapes import Shapes
from hs_assets.conversations.text import BLOCK, Text

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 30
MALFORMED_ROW = "malformed CSV"
FENCE = re.compile(r"\s*(?:`{3,}|~{3,})\w*\s*")  # Markdown's, around a pasted table

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE))


def read_csv(stream: IO[bytes], shapes: Shapes) -> Rows:
    text = Text(stream)
    sample = io.StringIO(text.head[:BLOCK]).readlines()
    candidates = [candidate for delimiter in DELIMITERS for candidate in _headers(sample, delimiter, shapes)]
    if not candidates:
        return
    _, delimiter, skipped = max(candidates, key=lambda candidate: candidate[0])
    spaced = 0 < sample[skipped].count(delimiter) == sample[skipped].count(delimiter + " ")
    records = _records(islice(text.lines(), skipped, None), skipped + 1, delimiter, spaced)
    if any(map(FENCE.fullmatch, sample[:skipped])):
        records = _between_fences(records)
    number, header = next(records)
    if isinstance(header, Unusable):
        raise ValueError(f"its header on line {number} is {header}")
    for name, count in (names := Counter(map(name_of, header))).items():
        if count > 1 and shapes.knows(name):
            raise ValueError(f"its header on line {number} has the column '{name}' twice")
    for number, cells in records:
        if isinstance(cells, Unusable):
            yield f"line {number}", cells
        elif _width(cells) > _width(header) or len(cells) == 1 < _width(header):
            if _width(cells):
                hint = f"it has {len(cells)} cells for {len(header)} columns; quote text that holds {delimiter!r}"
                yield f"line {number}", Unusable(MALFORMED_ROW, hint)
        elif _width(cells):
            again = [cells[0].lstrip("\ufeff"), *cells[1:]]
            if name_of(again[0]) in names and Counter(map(name_of, again)) == names:
                header = again  # joined files repeat it, perhaps in another order
            else:
                yield f"line {number}", dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def _headers(sample: list[str], delimiter: str, shapes: Shapes) -> Iterator[tuple[tuple[int, ...], str, int]]:
    """Each line that may be the header: how well it fits, its delimiter, and the number of lines above it."""
    reader, records, above = csv.reader(sample, delimiter=delimiter, skipinitialspace=True), [], 0
    with suppress(csv.Error):
        for cells in islice(reader, 200):
            if _width(cells) and not _is_fence(cells):
                records.append((above, cells))
            above = reader.line_num
    widest = 0
    for number, (above, cells) in enumerate(records[:MAX_TITLE_ROWS]):
        known, width, below = sum(map(shapes.knows, cells)), _width(cells), records[number + 1 :]
        # A title is narrower than its table. One such as "Questions" stands a blank line above a column's name.
        is_title = width == 1 and any(line > above + 1 and shapes.knows(first[0]) for line, first in below[:1])
        if (width > widest or known > 1 or known == width) and not is_title:
            needed = 2 if known > 1 else width  # cells in most rows. Prompts of one column may hold commas.
            is_table = len(cells) > 1 and 2 * sum(len(row) >= needed for _, row in below) > len(below)
            alike = sum(len(row) == len(cells) for _, row in below)
            yield (known > 0 and (is_table or len(cells) == 1), known, is_table, alike, width), delimiter, above
        widest = max(widest, width)


def _records(lines: Iterator[str | None], number: int, delimiter: str, spaced: bool) -> Iterator[tuple[int, Any]]:
    """The cells of each record, or its Unusable, with the line on which it starts."""
    taken: list[str | None] = []
    size = 0

    def feed() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += MAX_ROW_SIZE if line is None else len(line)
            if taken and size > MAX_ROW_SIZE:
                raise ValueError(f"the quote that opens on line {number} is not closed within 16 MiB")
            taken.append(line)
            yield line or ""

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        try:
            if (cells := next(reader, None)) is None:
                return
            yield number, Unusable(TOO_LARGE) if taken[0] is None else cells
        except csv.Error as error:
            for offset, line in enumerate(taken):  # a stray quote takes the lines after it along, and each counts
                if line and delimiter == "\t":  # TSV is often written with no quoting at all
                    yield number + offset, line.removesuffix("\n").split("\t")
                elif line and line.strip():
                    yield number + offset, Unusable(MALFORMED_ROW, f"a quote on line {number}: {error}")
        number, size = number + len(taken), 0
        taken.clear()


def _between_fences(records: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """For records that begin below an opening fence. What follows the closing one is prose."""
    inside = True
    for number, cells in records:
        if isinstance(cells, list) and _is_fence(cells):
            inside = not inside
        elif inside or isinstance(cells, Unusable):
            yield number, cells
        elif _width(cells):
            yield number, Unusable(MALFORMED_ROW, "it stands outside the Markdown fence; remove the fence's lines")


def _is_fence(cells: list[str]) -> bool:
    return len(cells) == 1 and bool(FENCE.fullmatch(cells[0]))


def _width(cells: list[str]) -> int:
    """Up to the last cell that is not blank."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)
