"""What an evaluation found, and where that is kept."""

from typing import Any

from pydantic import BaseModel, Field

from hs_assets.recipe import Recipe
from hs_assets.registry.serving_lines import NO_LINES, serving_lines
from hs_assets.registry.speeds import Speed, fastest, speedups
from hs_assets.registry.versions import DraftSpec
from hs_assets.store import paths
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.store.store import Record, Store
from hs_assets.target.pin import Target
from hs_assets.utils.errors import CheckFailed
from hs_assets.utils.secrets import redact


class SampleAnswer(BaseModel):
    """The answer that a report shows."""

    prompt: str
    spans: list[tuple[str, bool]]  # each with whether the draft supplied it


class EvaluationReport(Record):
    """The results of one evaluation of a draft."""

    method: str = ""
    tokens: int = 0
    measured_on: str | None = None  # in words. Format 1 did not record it
    temperature: float = 0.0
    top_p: float = 1.0
    predicted: dict[str, Any] | None = None
    served: dict[str, Any] | None = None
    probabilistic: dict[str, Any] | None = None  # as `served`, but with probabilistic drafts and block verification
    speeds: list[Speed] = Field(default_factory=list)
    serving_options: dict[str, Any] | None = None  # for vLLM's `speculative_config`, as the timings chose them
    timing_failures: list[str] = Field(default_factory=list)
    same_text: float | None = None  # the share of greedy answers that the draft left as they were
    problems: list[str] = Field(default_factory=list)
    vllm: str | None = None
    hf_overrides: dict[str, Any] | None = None  # what the draft needs in the target's config
    accelerator: bool = False  # whether vLLM ran on one. Timings on a CPU decide nothing
    sample: SampleAnswer | None = None

    @property
    def figures(self) -> dict[str, Any] | None:
        """Return the acceptance that vLLM counted, or else the predicted one."""
        return self.served or self.predicted

    @property
    def basis(self) -> str | None:
        """Return what the figures were measured on, in words."""
        if self.measured_on or not self.figures:
            return self.measured_on
        if "prompts" in self.figures:
            return f"the target's greedy answers to prompts ({self.figures['prompts']:,})"
        return "the dataset's own held-out answers, which can overstate what is served"

    def describe(self, recipe: Recipe, target: Target | None, folder: str) -> dict[str, Any]:
        """Return the report with each speed-up, and the commands that serve the draft as fast as was measured."""
        speeds = speedups(self.speeds)
        lines = NO_LINES
        if target and self.predicted and not self.problems:
            best = fastest(speeds)
            length = best["draft_length"] if best else len(self.predicted["per_position"])
            lines = serving_lines(
                recipe, target, self.method, folder, length, self.hf_overrides, None, self.serving_options
            )
        return self.model_dump(exclude={"format", "sample"}) | {"speeds": speeds, "measured_on": self.basis} | lines


def last_report(store: Store, inputs: DraftSpec) -> EvaluationReport | None:
    """Return the report of the draft's last served evaluation, whether it passed or failed."""
    return store.read(paths.last_evaluation(inputs.fingerprint), EvaluationReport)


def commit_or_fail(report: EvaluationReport, inputs: DraftSpec, writer: Writer) -> Manifest:
    """Commit a served evaluation, or raise CheckFailed if it found problems.

    A failure is recorded but not committed, so the stage stays missing and the next run tries again.
    """
    report.problems = list(map(redact, report.problems))
    writer.artifact.store.replace(paths.last_evaluation(inputs.fingerprint), report)
    if report.problems:
        raise CheckFailed(f"The draft failed its evaluation and is not released. {' '.join(report.problems)}")
    return commit_report(report, writer)


def commit_report(report: EvaluationReport, writer: Writer, **facts: Any) -> Manifest:
    """Commit the report as a file, and as the manifest's facts, which is where `status` reads it."""
    writer.write("evaluation.json", report.model_dump_json(indent=2).encode())
    return writer.commit(**report.model_dump(), **facts)
