"""How stages say how far they are, without knowing who is watching."""


class Progress:
    """Reports to nobody. The command line subclasses it."""

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        """Begin a task, which ends the one before. `done` is work that an earlier run finished."""

    def say(self, message: str) -> None:
        """Note something for a log, such as the start of a long wait."""

    def loaded(self) -> None:
        """Note that a model has finished loading, so that the wait is not counted in the current task's rate."""

    def advance(self, amount: int, note: str = "") -> None:
        """Count finished work on the current task."""

    def measure(self, step: int, figures: dict[str, float]) -> None:
        """Note how training stands after so many optimizer steps."""
