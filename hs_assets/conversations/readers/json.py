"""Read the rows of JSON text: a value on each line, an array, indented values, or an object around an array.

Any of these may have either suffix, .json or .jsonl. A streaming parser would stop for good at the first bad row,
or at the NaN that Python writes, so the rows are cut out here and parsed one by one.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from hs_assets.conversations.columnar import columns_to_rows
from hs_assets.conversations.conversation import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, InvalidRow, Rows, TextLine
from hs_assets.conversations.readers.hints import RowHints
from hs_assets.conversations.readers.text import BLOCK, TextStream

DECODER = json.JSONDecoder(strict=False)
GAP = re.compile(r"[\s,\ufeff\x1a]*")  # files that were joined have a byte-order mark in the middle
SYNTAX = re.compile(r'\\.?|["\[\]{}]', re.S)
LIST_OF_OBJECTS = re.compile(r'"([^"\\]{1,80})"\s*:\s*(\[)\s*(?=\{)')
LIST_OF_TURNS = re.compile(r'\[\s*\{\s*"(role|from)"\s*:\s*"(system|user|human)"')
SAMPLE_LINES = 200
MAX_WRAPPER_KEYS = 8  # how many of an object's lists are tried as its list of rows


def read_json(stream: IO[bytes], hints: RowHints) -> Rows:
    """Yield each row with its place. A row that cannot be parsed comes as an InvalidRow."""
    text = TextStream(stream)
    if _is_json_lines(text.head):
        return _line_rows(text, hints)
    return _document_rows(_Scanner(text), hints)


def read_log(stream: IO[bytes]) -> Rows:
    """Yield the records of a text log, each with its place. A line that is not JSON comes as a TextLine."""
    for number, line in enumerate(TextStream(stream, is_log=True).lines(), 1):
        for record in [InvalidRow(TOO_LARGE)] if line is None else _log_records(line):
            yield f"line {number}", record


def _log_records(line: str) -> Iterator[Any]:
    line = line.lstrip("\0").rstrip("\n")  # a log that is truncated under its writer starts with zeros
    if not line.lstrip().startswith('{"'):
        yield from [TextLine(line)] if line.strip() else []
        return
    for record in _parse_values(line):
        is_from_docker = isinstance(record, dict) and "stream" in record and isinstance(record.get("log"), str)
        yield from _log_records(record["log"]) if is_from_docker else [record]


def _is_json_lines(head: str) -> bool:
    """Return whether the text is to be read line by line. Text that does not start like a JSON document is too."""
    lines = [line for line in map(str.strip, head.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]) if line]
    if not lines or lines[0][0] not in "[{":
        return True
    is_whole = [line[0] + line[-1] in ("{}", "[]") for line in lines]
    return len(lines) > 1 and (is_whole[0] or 2 * sum(is_whole) >= len(is_whole))


def _line_rows(text: TextStream, hints: RowHints) -> Rows:
    for number, line in enumerate(text.lines(), 1):
        values = [InvalidRow(TOO_LARGE)] if line is None else _parse_values(line)
        for value in values:
            rows = _rows_in(value, hints) if isinstance(value, list) else [value]
            for row in rows:
                yield f"line {number}", row


def _parse_values(text: str) -> list[Any]:
    """Return the values that follow each other in the text, or one InvalidRow if any cannot be parsed."""
    values = []
    position = _skip_gap(text, 0)
    try:
        while position < len(text):
            value, end = DECODER.raw_decode(text, position)
            values.append(value)
            position = _skip_gap(text, end)
    except (ValueError, RecursionError) as error:
        return [_parse_failure(error)]
    return values


def _document_rows(scanner: "_Scanner", hints: RowHints) -> Rows:
    if wrapper := _find_wrapped_list(scanner.buffer, hints):
        yield from _wrapped_rows(scanner, wrapper, hints)
        return
    while start := scanner.peek():
        if start == "[" and not LIST_OF_TURNS.match(scanner.buffer, scanner.position):
            yield from _array_rows(scanner)
        else:
            place = f"line {scanner.line}"
            for row in _rows_in(scanner.take_value(), hints):
                yield place, row


def _wrapped_rows(scanner: "_Scanner", wrapper: re.Match[str], hints: RowHints) -> Rows:
    """Yield the rows of the list inside an object, and then check that the object holds no others."""
    scanner.move_to(wrapper.start(2))
    yield from _array_rows(scanner)
    rest = '{"": 0' + scanner.look_ahead(MAX_ROW_SIZE)  # the object's remaining keys, made into an object again
    if other := _find_wrapped_list(rest, hints):
        raise ValueError(f"it has rows under both '{wrapper[1]}' and '{other[1]}', so save each list on its own")
    values = _parse_values(rest)
    if not isinstance(values[0], dict) or len(values) > 1:
        raise ValueError(f"what follows the list '{wrapper[1]}' on line {scanner.line} does not close the object")


def _array_rows(scanner: "_Scanner") -> Rows:
    scanner.move_to(scanner.position + 1)
    number = 0
    while (start := scanner.peek()) != "]":
        if not start:
            raise ValueError(f"it ends after row {number}, before its array is closed")
        number += 1
        yield f"line {scanner.line}, row {number}", scanner.take_value()
    scanner.move_to(scanner.position + 1)


def _find_wrapped_list(text: str, hints: RowHints) -> re.Match[str] | None:
    """Return where an object such as {"version": 1, "data": [...]} starts its list of rows, if it has one."""
    for found in islice(LIST_OF_OBJECTS.finditer(text, 0, BLOCK), MAX_WRAPPER_KEYS):
        before = _parse_values(text[: found.start()] + '"": 0}')  # the keys before the list, as a whole object
        if len(before) != 1 or not isinstance(before[0], dict) or hints.is_row(before[0]):
            continue
        try:
            first_item = DECODER.raw_decode(text, found.end())[0]
        except (ValueError, RecursionError):
            continue
        if hints.is_row_list(found[1], first_item):
            return found
    return None


def _rows_in(value: Any, hints: RowHints) -> list[Any]:
    """Return the value as one row, unless it is a list of rows, rows by their ids, or columns as pandas writes them."""
    if isinstance(value, list):
        return value if value and hints.is_row(value[0]) else [value]
    if isinstance(value, dict) and not hints.is_row(value):
        is_keyed_by_column = len(value) > 1 and all(len(key) > 1 and hints.is_column(key) for key in value)
        by_id = [] if is_keyed_by_column else list(value.values())
        for rows in (by_id, columns_to_rows(value)):
            if rows and all(isinstance(row, dict) for row in rows) and hints.is_row(rows[0]):
                return rows
    return [value]


def _skip_gap(text: str, position: int) -> int:
    gap = GAP.match(text, position)
    return gap.end() if gap else position


def _parse_failure(error: Exception) -> InvalidRow:
    if isinstance(error, RecursionError):
        return InvalidRow(TOO_DEEP)
    return InvalidRow("not JSON", getattr(error, "msg", ""))


class _Scanner:
    """Takes one JSON value at a time from text of any length."""

    def __init__(self, text: TextStream) -> None:
        self._rest = text.rest
        self.buffer = text.head
        self.position = 0  # in the buffer
        self.line = 1

    def move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def look_ahead(self, size: int) -> str:
        """Return the text from the current position on, after reading up to `size` more characters."""
        self._read_more(size)
        return self.buffer

    def peek(self) -> str:
        """Move to the next value and return its first character, or nothing at the end of the text."""
        while True:
            self.move_to(_skip_gap(self.buffer, self.position))
            if len(self.buffer) - self.position > 1024 or not self._read_more(BLOCK):
                return self.buffer[self.position : self.position + 1]

    def take_value(self) -> Any:
        """Return the next value, or an InvalidRow if it is malformed or too large, and move past it."""
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
            except (ValueError, RecursionError) as error:
                problem = _parse_failure(error)
                if self._may_be_incomplete(error):
                    pending = len(self.buffer) - self.position
                    if pending > MAX_ROW_SIZE:
                        problem = InvalidRow(TOO_LARGE)
                    elif self._read_more(max(BLOCK, pending)):
                        continue
                self._skip_bad_row(problem)
                return problem
            size = end - self.position
            self.move_to(end)
            return value if size <= MAX_ROW_SIZE else InvalidRow(TOO_LARGE)

    def _may_be_incomplete(self, error: Exception) -> bool:
        """Return whether parsing may have failed only because the buffer ends inside the value."""
        if not isinstance(error, json.JSONDecodeError):
            return False
        # The parser has one error type, and reports an unterminated string at the string's start.
        return error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16

    def _skip_bad_row(self, problem: InvalidRow) -> None:
        """Move past a bad row, or raise ValueError if its brackets do not balance: no later row could be trusted."""
        line = self.line
        is_closed = self.buffer[self.position] in "[{" and self._skip_to_closing_bracket()
        if not is_closed or self.peek() not in ("{", "[", "]", ""):
            raise ValueError(f"the row that starts on line {line} is {problem}, and its end cannot be found")

    def _skip_to_closing_bracket(self) -> bool:
        """Move past the bracket that closes the one at the current position. Return whether there is one."""
        depth = 0
        in_string = False
        for token in self._syntax_tokens():
            if token == '"':
                in_string = not in_string
            elif not in_string and token[0] != "\\":
                depth += 1 if token in "[{" else -1
                if depth == 0:
                    return True
        return False

    def _syntax_tokens(self) -> Iterator[str]:
        """Yield each quote, bracket and escape, and move past it."""
        while True:
            for found in SYNTAX.finditer(self.buffer, self.position):
                if found[0] == "\\":  # the other half of the escape has not been read yet
                    self.move_to(found.start())
                    break
                self.move_to(found.end())
                yield found[0]
            else:
                self.move_to(len(self.buffer))
            if not self._read_more(BLOCK):
                return

    def _read_more(self, size: int) -> bool:
        """Drop the text before the current position, and append more. Return whether there was any."""
        more = self._rest.read(size)
        self.buffer = self.buffer[self.position :] + more
        self.position = 0
        return bool(more)
