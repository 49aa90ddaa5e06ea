"""Regroup the records of a file into rows, each of which holds one conversation or one call to a model."""

from hs_assets.conversations.conversation import NOT_A_CALL, InvalidRow, Rows, TextLine
from hs_assets.conversations.formats.detect import split_instances


def assemble(records: Rows) -> Rows:
    """Yield the rows that the records of one file add up to, each with its place."""
    for place, record in records:
        for row in split_instances(record):
            yield place, InvalidRow(NOT_A_CALL) if isinstance(row, TextLine) else row
