"""Hands the gate's answers and their states over from the evaluation, where one process runs both stages.

The evaluation has the target loaded anyway, so the gate need not load it twice more. Importing this loads no torch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hs_assets.evaluation.acceptance import Predictor
    from hs_assets.evaluation.generations import Generation
    from hs_assets.evaluation.held_out import Prompt


@dataclass
class GateAnswers:
    """The answers that the gate is expected to ask for. The evaluation fills in their generations and predictor."""

    wanted: "list[tuple[Prompt, int]]"  # as `Answerer.varied_answers` takes them
    max_tokens: int
    generations: "list[Generation]" = field(default_factory=list)
    predictor: "Predictor | None" = None
    folder: TemporaryDirectory[str] = field(default_factory=TemporaryDirectory)  # of the predictor's states


class Handover:
    """Holds the gate's answers for at most one draft."""

    def __init__(self) -> None:
        self._held: tuple[str, GateAnswers] | None = None

    def hold(self, draft: str, answers: GateAnswers) -> None:
        """Keep the answers for the draft with this fingerprint, in place of any others."""
        self.close()
        self._held = draft, answers

    @contextmanager
    def take(self, draft: str) -> Iterator[GateAnswers | None]:
        """Yield the answers that are held for this draft, if any, and drop them afterwards."""
        try:
            yield self._held[1] if self._held and self._held[0] == draft else None
        finally:
            self.close()

    def close(self) -> None:
        """Drop whatever the gate has not taken."""
        if self._held:
            self._held[1].folder.cleanup()
        self._held = None
