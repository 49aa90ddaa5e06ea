"""The interface through which stages report their progress."""


class Progress:
    """Ignores every report. The command line and the trackers subclass it."""

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        """Begin a task, which ends the one before. `done` is work that an earlier run finished."""

    def say(self, message: str) -> None:
        """Log a message, such as the start of a long wait."""

    def loaded(self) -> None:
        """Report that a model has finished loading, so that the wait is not counted in the current task's rate."""

    def advance(self, amount: int, note: str = "") -> None:
        """Count finished work on the current task."""

    def measure(self, step: int, metrics: dict[str, float]) -> None:
        """Report the training metrics after `step` optimizer steps."""
