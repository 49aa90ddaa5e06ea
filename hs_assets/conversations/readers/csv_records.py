"""Split the lines of a table into records, so that a stray quote never swallows a line without a count."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from hs_assets.conversations.conversation import MAX_ROW_SIZE, TOO_LARGE, InvalidRow

MALFORMED_ROW = "malformed CSV"
OFTEN_UNQUOTED = "\t|"  # the delimiters of tables in which a quote may be just a character
SAMPLE_RECORDS = 200

Records = Iterator[tuple[int, list[str] | InvalidRow]]  # each with the line on which it starts

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE))


def width(cells: list[str]) -> int:
    """Return the number of cells up to the last that is not blank."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def fits(cells: list[str], columns: int) -> bool:
    """Return whether the cells can be a row. Its last cells may be left out, but a line of one cell is prose."""
    return width(cells) <= columns and not len(cells) == 1 < columns


class RecordSplitter:
    """Splits one table. It learns how quotes are used from `sample`, the table's first lines from its header on."""

    def __init__(self, sample: list[str], delimiter: str) -> None:
        self._delimiter = delimiter
        self._space_follows_delimiter = 0 < sample[0].count(delimiter) == sample[0].count(delimiter + " ")
        self._columns = len(self._plain_cells(sample[0]))
        self._is_quoted = sample[0].startswith('"') or self._has_cell_of_several_lines(sample)

    def records(self, lines: Iterable[str | None], number: int) -> Records:
        """Yield the records of the lines, the first of which has this number. None is a line that is too long."""
        taken: list[str] = []  # the lines of the current record
        size = 0

        def feed() -> Iterator[str]:
            nonlocal size
            for line in lines:
                size += MAX_ROW_SIZE + 1 if line is None else len(line)
                if taken and size > MAX_ROW_SIZE:
                    raise ValueError(f"the quote that opens on line {number} is not closed within 16 MiB")
                taken.append(line or "")
                yield taken[-1]

        reader = self._reader(feed())
        while True:
            try:
                cells = next(reader, None)
                if cells is None:
                    return
            except csv.Error as error:
                problem = None if self._delimiter == "\t" else f"a quote on line {number}: {error}"
                yield from self._line_by_line(taken, number, problem)
            else:
                if size > MAX_ROW_SIZE:
                    yield number, InvalidRow(TOO_LARGE)
                else:
                    yield from self._check_record(cells, taken, number)
            number += len(taken)
            size = 0
            taken.clear()

    def _check_record(self, cells: list[str], lines: list[str], number: int) -> Records:
        """Yield the record that the lines were parsed into, unless its quotes may be text and each line a row."""
        is_plain = len(lines) == 1 and ('"' not in lines[0] or len(cells) == self._columns)
        if is_plain or not self._look_like_rows(lines):
            yield number, cells
            return
        may_be_text = self._delimiter in OFTEN_UNQUOTED and not self._is_quoted
        if fits(cells, self._columns) and not may_be_text:
            yield number, cells
        elif may_be_text and not fits(cells, self._columns):
            yield from self._line_by_line(lines, number, None)
        else:
            problem = (
                f"the quote on line {number} may be text, or enclose a cell that ends on line "
                f"{number + len(lines) - 1}; put every cell in quotes, or save the file as JSONL"
            )
            yield from self._line_by_line(lines, number, problem)

    def _line_by_line(self, lines: list[str], number: int, problem: str | None) -> Records:
        """Yield each line as a bad row with this problem or, if there is none, as a record whose quotes are text."""
        for offset, line in enumerate(lines):
            if line.strip():
                yield number + offset, InvalidRow(MALFORMED_ROW, problem) if problem else self._plain_cells(line)

    def _look_like_rows(self, lines: list[str]) -> bool:
        """Return whether the first line, and at least half of the others, have a cell for each column."""
        first, *others = (self._plain_cells(line) for line in lines if line.strip())
        whole = sum(len(cells) == self._columns and bool(cells[0].strip()) for cells in others)
        return 1 < self._columns == len(first) and 2 * whole >= len(others)

    def _has_cell_of_several_lines(self, sample: list[str]) -> bool:
        """Return whether a record spans lines that are not rows themselves, which shows that quoting is used."""
        reader = self._reader(sample)
        start = 0
        with suppress(csv.Error):
            for cells in islice(reader, SAMPLE_RECORDS):
                lines = sample[start : reader.line_num]
                start = reader.line_num
                if len(lines) > 1 and len(cells) == self._columns and not self._look_like_rows(lines):
                    return True
        return False

    def _reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._space_follows_delimiter, strict=True)

    def _plain_cells(self, line: str) -> list[str]:
        return line.removesuffix("\n").split(self._delimiter)
