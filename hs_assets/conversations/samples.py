"""The rows that `answers.samples` makes of one conversation."""

from dataclasses import replace

from hs_assets.conversations.conversation import Conversation

MARK = "sample"  # the key of a row's first user turn that holds the sample's number


def sample_of(row: Conversation, number: int) -> Conversation:
    """Return the row as the prompt of another answer.

    The mark gives it a key, and thus a seed, of its own. Its text is the same, and so is its side of the split.
    """
    if not number or not row.messages:  # a tokenized row cannot be answered again, and its copies are duplicates
        return row
    first = next(turn for turn, message in enumerate(row.messages) if message["role"] == "user")
    messages = list(row.messages)
    messages[first] = messages[first] | {MARK: number}
    return replace(row, messages=messages)


def original_of(row: Conversation) -> Conversation:
    """Return the conversation of which the row is a sample."""
    return replace(row, messages=[{key: turn[key] for key in turn if key != MARK} for turn in row.messages])
