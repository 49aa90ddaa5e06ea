"""Records each step's loss and gradient norm, and reports them without waiting for the device on every step."""

import time

import numpy as np
import torch
from torch import Tensor

from hs_assets.training.distributed import Ranks
from hs_assets.training.schedule import Schedule
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

STEPS_PER_REPORT = 20
LOSS_CURVE_POINTS = 50
COLUMNS = ("loss", "gradient")


class LossHistory:
    """Each step's loss and gradient norm. They stay on the device until `report` reads them."""

    def __init__(self, schedule: Schedule, peak_lr: float, ranks: Ranks) -> None:
        self._schedule = schedule
        self._peak_lr = peak_lr
        self._ranks = ranks
        self._unreported: list[tuple[Tensor, Tensor]] = []
        self._reported_at = time.monotonic()
        self.values = torch.zeros(len(schedule), len(COLUMNS))  # averaged over the ranks
        self.note = ""  # the recent loss, for a progress bar

    @property
    def report_due(self) -> bool:
        return len(self._unreported) == STEPS_PER_REPORT

    def record(self, loss: Tensor, gradient_norm: Tensor) -> None:
        """Add a step's values, without reading them from the device."""
        self._unreported.append((loss, gradient_norm))

    def report(self, steps_done: int, progress: Progress) -> None:
        """Read and report the new steps' values. Raise `UserError` if one is not finite.

        Every rank must call this before each checkpoint, so that none is saved after a step that diverged.
        """
        start = steps_done - len(self._unreported)
        stacked = torch.stack([value for pair in self._unreported for value in pair])
        new_values = self._ranks.all_reduce(stacked.view(-1, len(COLUMNS)).cpu()) / self._ranks.size
        self.values[start:steps_done] = new_values
        self._unreported.clear()
        self._require_finite(new_values, start)

        now = time.monotonic()
        loss, gradient_norm = new_values.mean(0).tolist()
        metrics = {
            "loss": loss,
            "gradient_norm": gradient_norm,
            "learning_rate": self._peak_lr * self._schedule.lr_factor(steps_done - 1),
            "tokens_per_second": sum(self._schedule.tokens[start:steps_done]) / (now - self._reported_at),
        }
        self._reported_at = now
        progress.measure(steps_done, metrics)
        recent_losses = self.values[max(0, steps_done - STEPS_PER_REPORT) : steps_done, 0]
        self.note = f"loss {recent_losses.mean():.2f}"

    def final_gradient_norm(self) -> float:
        """Return the mean gradient norm of the last few steps."""
        return float(self.values[-STEPS_PER_REPORT:, 1].numpy().mean())

    def loss_curve(self) -> list[float]:
        """Return the mean loss of each of up to `LOSS_CURVE_POINTS` equal spans of the steps."""
        losses = self.values[:, 0].numpy()
        return [float(span.mean()) for span in np.array_split(losses, min(LOSS_CURVE_POINTS, len(losses)))]

    def _require_finite(self, values: Tensor, start: int) -> None:
        not_finite = (~values.isfinite()).nonzero().tolist()
        if not_finite:
            offset, column = not_finite[0]
            raise UserError(
                f"The {COLUMNS[column]} is not finite at step {start + offset + 1}. Set draft.learning_rate "
                f"below {self._peak_lr:.1e}. Any checkpoint from before that step is kept."
            )
