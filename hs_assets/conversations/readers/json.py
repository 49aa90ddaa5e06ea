"""The rows of JSON text: a value a line, an array, values spread over lines, or an object around the array.

People give any of them either suffix. A streaming parser would stop for good at the first bad row,
or at the NaN that Python writes, so the rows are cut out here and parsed one by one.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from hs_assets.conversations.conversation import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, InvalidRow, Rows
from hs_assets.conversations.formats.columns import MESSAGES
from hs_assets.conversations.formats.detect import FormatDetector
from hs_assets.conversations.formats.fields import fields_of, name_of, transposed
from hs_assets.conversations.readers.text import BLOCK, Text

DECODER = json.JSONDecoder(strict=False)
GAP = re.compile(r"[\s,\ufeff\x1a]*")  # files that were joined have a byte-order mark in the middle
SYNTAX = re.compile(r'\\.?|["\[\]{}]', re.S)
LIST_OF_OBJECTS = re.compile(r'"([^"\\]{1,80})"\s*:\s*(\[)\s*(?=\{)')
LIST_OF_TURNS = re.compile(r'\[\s*\{\s*"(role|from)"\s*:\s*"(system|user|human)"')


def read_json(stream: IO[bytes], shapes: FormatDetector) -> Rows:
    text = Text(stream)
    lines = [line for line in map(str.strip, text.head.split("\n", 200)[:200]) if line]
    whole = [line[0] + line[-1] in ("{}", "[]") for line in lines]
    if not lines or lines[0][0] not in "[{" or (len(lines) > 1 and (whole[0] or 2 * sum(whole) >= len(whole))):
        return _lines(text, shapes)
    return _document(_Scanner(text), shapes)


def _lines(text: Text, shapes: FormatDetector) -> Rows:
    for number, line in enumerate(text.lines(), 1):
        for value in [InvalidRow(TOO_LARGE)] if line is None else _values(line):
            for row in _rows_in(value, shapes) if isinstance(value, list) else [value]:
                yield f"line {number}", row


def _values(line: str) -> list[Any]:
    values, at = [], 0
    try:
        while (at := _after_gap(line, at)) < len(line):
            value, at = DECODER.raw_decode(line, at)
            values.append(value)
    except (ValueError, RecursionError) as error:
        return [_unparsed(error)]
    return values


def _document(scanner: "_Scanner", shapes: FormatDetector) -> Rows:
    if wrapper := _wrapper(scanner.buffer, shapes):
        scanner.move(wrapper.start(2))
        yield from _array(scanner)
        rest = scanner.ahead(MAX_ROW_SIZE)
        if other := _wrapper('{"": 0' + rest, shapes):
            raise ValueError(f"it has rows under both '{wrapper[1]}' and '{other[1]}', so save each list on its own")
        if not isinstance((values := _values('{"": 0' + rest))[0], dict) or len(values) > 1:
            raise ValueError(f"what follows the list '{wrapper[1]}' on line {scanner.line} does not close the object")
        return
    while start := scanner.peek():
        if start == "[" and not LIST_OF_TURNS.match(scanner.buffer, scanner.at):
            yield from _array(scanner)
        else:
            place = f"line {scanner.line}"
            yield from ((place, row) for row in _rows_in(scanner.value(), shapes))


def _array(scanner: "_Scanner") -> Rows:
    scanner.move(scanner.at + 1)
    number = 0
    while (start := scanner.peek()) != "]":
        if not start:
            raise ValueError(f"it ends after row {number}, before its array is closed")
        number += 1
        yield f"line {scanner.line}, row {number}", scanner.value()
    scanner.move(scanner.at + 1)


def _wrapper(text: str, shapes: FormatDetector) -> re.Match[str] | None:
    """Where an object such as {"version": 1, "data": [...]} starts its list of rows."""
    for found, _ in zip(LIST_OF_OBJECTS.finditer(text, 0, BLOCK), range(8), strict=False):
        before = _values(text[: found.start()] + '"": 0}')
        if len(before) != 1 or not isinstance(before[0], dict) or shapes.recognises(before[0]):
            continue
        try:
            item = DECODER.raw_decode(text, found.end())[0]
        except (ValueError, RecursionError):
            continue
        is_exchange = name_of(found[1]) in (*MESSAGES[:-1], "history") and not fields_of(item).keys() & MESSAGES
        if shapes.recognises(item) and not is_exchange:
            return found
    return None


def _rows_in(value: Any, shapes: FormatDetector) -> list[Any]:
    """A value is one row, unless it is a list of rows, rows by their ids, or the columns that pandas writes."""
    if isinstance(value, list):
        return value if value and shapes.recognises(value[0]) else [value]
    if isinstance(value, dict) and not shapes.recognises(value):
        for rows in (list(value.values()), transposed(value)):
            if rows and all(isinstance(row, dict) for row in rows) and shapes.recognises(rows[0]):
                return rows
    return [value]


def _after_gap(text: str, at: int) -> int:
    gap = GAP.match(text, at)
    return gap.end() if gap else at


def _unparsed(error: Exception) -> InvalidRow:
    return (
        InvalidRow(TOO_DEEP) if isinstance(error, RecursionError) else InvalidRow("not JSON", getattr(error, "msg", ""))
    )


class _Scanner:
    """Takes one value at a time from text of any length."""

    def __init__(self, text: Text) -> None:
        self.rest, self.buffer, self.at, self.line = text.rest, text.head, 0, 1

    def move(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def ahead(self, size: int) -> str:
        self._read(size)
        return self.buffer

    def peek(self) -> str:
        """The character that starts the next value. Empty at the end."""
        while True:
            self.move(_after_gap(self.buffer, self.at))
            if len(self.buffer) - self.at > 1024 or not self._read(BLOCK):
                return self.buffer[self.at : self.at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.at)
            except (ValueError, RecursionError) as error:
                problem, pending = _unparsed(error), len(self.buffer) - self.at
                if problem.detail.startswith("Unterminated") or getattr(error, "pos", 0) > len(self.buffer) - 16:
                    if pending > MAX_ROW_SIZE:
                        problem = InvalidRow(TOO_LARGE)
                    elif self._read(max(BLOCK, pending)):
                        continue
                self._pass_over(problem)
                return problem
            size = end - self.at
            self.move(end)
            return value if size <= MAX_ROW_SIZE else InvalidRow(TOO_LARGE)

    def _pass_over(self, problem: InvalidRow) -> None:
        """Count brackets to the end of a bad row. Where they do not add up, no later row can be trusted."""
        line, depth, quoted = self.line, 0, False
        for token in self._syntax() if self.buffer[self.at] in "[{" else ():
            if token == '"':
                quoted = not quoted
            elif not quoted and token[0] != "\\":
                depth += 1 if token in "[{" else -1
                if depth == 0:
                    if self.peek() in ("{", "[", "]", ""):
                        return
                    break
        raise ValueError(f"the row that starts on line {line} is {problem}, and its end cannot be found")

    def _syntax(self) -> Iterator[str]:
        while True:
            for found in SYNTAX.finditer(self.buffer, self.at):
                if found[0] == "\\":  # the other half of the escape has not been read yet
                    self.move(found.start())
                    break
                self.move(found.end())
                yield found[0]
            else:
                self.move(len(self.buffer))
            if not self._read(BLOCK):
                return

    def _read(self, size: int) -> bool:
        more = self.rest.read(size)
        self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)
