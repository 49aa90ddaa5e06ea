"""Orders a source's new rows so that the logged requests of one conversation go into one chunk.

A log interleaves its conversations, and each request repeats the ones before it. Only within a chunk is that history
captured and stored once.
"""

import sqlite3
from collections.abc import Iterator

from hs_assets.conversations.conversation import Conversation

TABLE = "CREATE TABLE queue_order (number INTEGER PRIMARY KEY, first_prompt INT, second_prompt INT)"
# Many conversations may open with the same "Hi". Their second prompts tell them apart.
BY_CONVERSATION = """
    SELECT number FROM queue_order
    ORDER BY
        min(number) OVER (PARTITION BY first_prompt),
        min(number) OVER (PARTITION BY first_prompt, second_prompt),
        number
"""


class QueueOrder:
    """The order in which new rows are written to chunks. It is kept on disk."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._has_history = False
        database.execute(TABLE)

    def add(self, number: int, conversation: Conversation) -> None:
        """Record a new row. `number` must grow with the row's place in the source."""
        messages = conversation.messages
        answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        if answers and not messages[answers[0]].get("train", True):
            self._has_history = True
        prompts = [turn for turn in answers if turn and messages[turn - 1]["role"] not in ("system", "assistant")]
        # Python's hash differs between runs, but only which rows have equal hashes decides the order.
        hashes = [hash(tuple(message["content"] for message in messages[:turn])) for turn in prompts[:2]]
        first_prompt = hashes[0] if hashes else number
        second_prompt = hashes[1] if len(hashes) > 1 else 0
        self._database.execute("INSERT INTO queue_order VALUES (?, ?, ?)", [number, first_prompt, second_prompt])

    def numbers(self) -> Iterator[int]:
        """Yield the rows' numbers. They keep the order of the source, unless some row has untrained history."""
        query = BY_CONVERSATION if self._has_history else "SELECT number FROM queue_order ORDER BY number"
        for (number,) in self._database.execute(query):
            yield number
