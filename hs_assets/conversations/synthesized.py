"""The rows of a dataset with `synthesize`: placeholders, in whose place the stage `answers` writes prompts."""

from hs_assets.conversations.conversation import Conversation

# The first words of the prompts, in turn. They spread the prompts over kinds of task. An empty one leaves the target
# free, which gives the prompts that it knows best.
OPENINGS = (
    *("", "What", "", "How", "Write a", "", "Explain", "I", "Write a Python function", "Why", "Solve", "Can you"),
    *("", "Describe", "My", "Find the", "", "Compare", "Implement", "Give me", "If", "Rewrite", "Imagine"),
    *("", "Calculate", "Summarize", "Which", "Translate", "A", "Please", "Here is my code", "Create a", "In"),
)


def placeholder(number: int) -> Conversation:
    """Return the row that stands for the prompt with this number."""
    opening = OPENINGS[number % len(OPENINGS)]
    message = {"role": "user", "content": f"(The target writes prompt {number} here.)", "synthesize": opening}
    return Conversation(f"synthesized-{number}", [message])


def opening_of(row: Conversation) -> str | None:
    """Return the words with which a placeholder's prompt starts, or None if the row is no placeholder."""
    return row.messages[0].get("synthesize") if row.messages else None
