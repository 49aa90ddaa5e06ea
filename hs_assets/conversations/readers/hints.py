"""The questions that a reader may ask its caller, where the syntax of a file does not show where its rows are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RowHints:
    is_column: Callable[[str], bool]  # whether a name is that of a known column, which marks the header of a table
    is_row: Callable[[Any], bool]  # whether a JSON value is meant as one row, usable or not
    is_row_list: Callable[[str, Any], bool]  # whether the list under this key, with this first item, holds the rows
