"""What a stage is: where its results belong, how they are computed, and what must hold before they can be.

A stage knows nothing of Dagster. The assets, the planner, `status`, preflight, `gc` and `verify` loop over the
objects in table.py. Stages import torch only inside the methods that need it, so that loading definitions stays quick.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hs_assets.conversations.catalog import Chunk
from hs_assets.pipeline import defaults
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.registry.releases import Releases
from hs_assets.registry.versions import Version
from hs_assets.stages.worker import Worker
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.store.tables import read_table
from hs_assets.utils.progress import Progress


class Location(str):
    """A path or a URL in a stage's metadata. The UI shows it with a button to copy it."""


@dataclass(frozen=True)
class CheckSpec:
    """An asset check, as the UI names and describes it."""

    name: str
    description: str


@dataclass(frozen=True)
class CheckResult:
    """What a stage's check found. A check that could not be run has not passed, and is only a warning."""

    passed: bool
    description: str | None = None
    is_warning: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)


class Stage(ABC):
    """A step of the pipeline that leaves results in the store."""

    name: str  # as in the table of recipe/stages.py. It also names its asset and its folder in the store
    description: str
    kind = "pytorch"  # the icon on its asset
    check: CheckSpec | None = None  # it fails when `run` raises `CheckFailed`

    def enabled(self, recipe: Recipe) -> bool:
        """Return whether the recipe has this stage."""
        return True

    def check_recipe(self, pipeline: Pipeline) -> None:  # noqa: B027
        """Raise `UserError` for a mistake in the recipe. Any machine can find it, before work is spent."""

    def check_machine(self, pipeline: Pipeline) -> None:  # noqa: B027
        """Raise `UserError` for what this machine lacks.

        A finished stage must need nothing, so that its results can be taken to a smaller machine.
        """


class ChunkedStage(Stage):
    """A stage with one result for each chunk. Its input is the result of the chunked stage before it in the table."""

    needs_target = True  # whether its folder is known only once the target is pinned
    may_drop_every_row = False  # if so, a run stops after it when a dataset has no row left
    row_index: str | None = None  # a Parquet file of the result, whose column `row` lists the rows that it holds

    @abstractmethod
    def fingerprint(self, pipeline: Pipeline) -> str:
        """Return a fingerprint of everything that changes a chunk's bytes, apart from the chunk's rows."""

    @abstractmethod
    def run(self, worker: Worker, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        """Yield each chunk's manifest, in order. A chunk that is committed already is not computed again."""

    def config_hash(self, recipe: Recipe) -> str:
        """Return the part of the asset's key that is equal for recipes that can share the asset.

        It follows from the recipe's text alone. By default, each recipe has an asset to itself.
        """
        return defaults.config_hash(recipe, self.name)

    def folder(self, pipeline: Pipeline) -> str:
        """Return the store path of the folder that holds the stage's chunks."""
        return paths.chunk.folder(self.name, self.fingerprint(pipeline))

    def stored_folders(self, pipeline: Pipeline) -> list[str]:
        """Return the stage's folders in the store, under any settings. This needs no target."""
        fingerprints = pipeline.store.names(paths.chunk.folder(self.name))
        return [paths.chunk.folder(self.name, fingerprint) for fingerprint in fingerprints]

    def output(self, pipeline: Pipeline, digest: str) -> Artifact:
        """Return the stage's result for a chunk, whether or not it is committed."""
        return Artifact(pipeline.store, f"{self.folder(pipeline)}/{digest}")

    def missing(self, pipeline: Pipeline, digests: list[str]) -> list[str]:
        """Return the digests of the chunks that are not committed. This changes nothing."""
        manifests = pipeline.store.each(Artifact.committed, [self.output(pipeline, digest) for digest in digests])
        return [digest for digest, manifest in zip(digests, manifests, strict=True) if not manifest]

    def has_work(self, pipeline: Pipeline) -> bool:
        """Return whether a dataset was never read, or has a chunk that the stage has not committed."""
        if not all(map(pipeline.has_been_read, pipeline.sources)):
            return True
        digests = [chunk.digest for source in pipeline.sources for chunk in pipeline.chunks(source)]
        return any(not self.output(pipeline, digest).committed() for digest in digests)

    def chunks_per_run(self, recipe: Recipe) -> int:
        """Return how many chunks a run takes when the daemon launches it. A local run takes them all."""
        return recipe.cluster.chunks_per_op

    def begin(self, pipeline: Pipeline, chunks: list[Chunk], progress: Progress) -> None:
        """Start the progress display for computing these chunks on this machine."""
        progress.start(self.name, sum(chunk.rows for chunk in chunks), "rows")

    def metadata(self, worker: Worker, pipeline: Pipeline, digest: str) -> dict[str, Any]:
        """Return what the UI shows of a chunk besides its manifest's figures. It must hold no text of a row."""
        return {}

    def check_result(self, manifests: dict[str, Manifest]) -> CheckResult:
        """Return what the stage's check says of a step's chunks, which are given by partition key."""
        raise NotImplementedError(f"The stage {self.name} has a check, so it must define check_result.")

    def rows_held(self, artifact: Artifact, rows: set[int]) -> set[int]:
        """Return those of the rows of which a result still holds anything, if only an id."""
        manifest = artifact.committed()
        if not manifest or rows <= set(manifest.facts.get("removed", ())):
            return set()
        dropped = {drop["row"] for drop in manifest.facts.get("drops", ())}
        return rows & (self.stored_rows(artifact) | dropped)

    def stored_rows(self, artifact: Artifact) -> set[int]:
        """Return the numbers of the rows that a committed result holds."""
        if not self.row_index:
            return set()
        return {row for batch in read_table(artifact, self.row_index, ["row"]) for row in batch["row"].to_pylist()}

    def remove_rows(self, artifact: Artifact, rows: set[int]) -> None:
        """Take rows out of a committed result. By default it is discarded, for the next run to compute without them."""
        artifact.discard(artifact.manifest())


class VersionedStage(Stage):
    """A stage with one result for each version. It follows the versioned stage before it in the table."""

    may_span_nodes = False  # whether its work can be spread over several pods

    @abstractmethod
    def output(self, pipeline: Pipeline, version: Version) -> Artifact:
        """Return the result that this machine would make, whether or not it is committed."""

    @abstractmethod
    def run(self, worker: Worker, pipeline: Pipeline, version: Version) -> tuple[Manifest, CheckResult | None]:
        """Return the result's manifest and what the stage's check found. A committed result is not computed again."""

    def acceptable(self, pipeline: Pipeline, version: Version, runs_here: bool) -> list[Artifact]:
        """Return the results of which any one, once committed, completes the stage.

        Unless the stage `runs_here`, nothing may be concluded from what is installed on this machine.
        """
        return [self.output(pipeline, version)]

    def stored(self, pipeline: Pipeline, versions: list[Version]) -> list[Manifest | None]:
        """Return the manifest of each version's result, or None where it has none. This is what `status` counts."""
        return pipeline.store.each(lambda version: self.output(pipeline, version).committed(), versions)

    @abstractmethod
    def stored_paths(self, pipeline: Pipeline) -> list[str]:
        """Return the store paths of the stage's results, under any settings. This needs no target."""

    def is_lost(self, releases: Releases, version: str, result: Artifact | None) -> bool:
        """Return whether the store has lost what was once reported for a version. None is a path that is gone."""
        return not (result and result.committed())

    def checkpoint_step(self, pipeline: Pipeline, version: Version) -> int:
        """Return how far unfinished work has been saved. An attempt that gets further is not counted as failed."""
        return 0

    def metadata(self, pipeline: Pipeline, version: Version) -> dict[str, Any]:
        """Return what the UI shows of a result besides its manifest's figures. None hides one of those."""
        return {}
