"""A recipe bound to a store: what each stage is made from, where its chunks belong, and which version comes next.

It knows nothing of Dagster, and imports no torch. What it takes from outside, such as the target's commit, is pinned in
the store at first use. Queries give it a `ReadOnlyStore`, which keeps those pins in memory.
"""

from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path

from hs_assets.conversations.catalog import Chunk, Snapshot, last_snapshot
from hs_assets.conversations.source import Source
from hs_assets.engines.vllm.installation import vllm_usable
from hs_assets.identity.recipe import Identity
from hs_assets.identity.unowned import old_place
from hs_assets.pipeline.defaults import (
    SAMPLING,
    Defaults,
    pin_date,
    pin_defaults,
    pin_model_changes,
    pin_state_defaults,
    token_defaults,
)
from hs_assets.pipeline.stored_layers import holds_states, pin_stored_layers
from hs_assets.pipeline.version_planner import VersionPlanner
from hs_assets.recipe import Recipe
from hs_assets.recipe.states import StateSettings
from hs_assets.registry.decontamination import find_contaminated_rows
from hs_assets.registry.eval_prompts import Prompts, pin_prompts, pinned_prompts
from hs_assets.registry.fit import TargetTraits, misfit
from hs_assets.registry.releases import Releases
from hs_assets.registry.versions import DraftSpec, PinnedChunk, Version, get_or_create_version, newest_version
from hs_assets.registry.warm_start import pin_warm_start
from hs_assets.states.layers import layer_ids
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.specs import AnswerSpec, StateSpec, TokenSpec
from hs_assets.store.store import Store
from hs_assets.target.pin import Target, pin_target, pinned_target
from hs_assets.utils.errors import UserError
from hs_assets.utils.secrets import without_secrets


def sources_of(recipe: Recipe) -> list[Source]:
    """Return a source for each of the recipe's datasets. Two datasets that read the same rows are refused."""
    sources: dict[str, Source] = {}
    for label, settings in recipe.datasets.items():
        samples = recipe.answers.samples if recipe.answers.regenerate and not settings.synthesize else 1
        source = Source(label, settings, recipe.locate(settings.path), samples=samples)
        if source.id in sources:
            other = sources[source.id].label
            raise UserError(f"{recipe.file}: datasets '{other}' and '{label}' read the same rows. Remove one.")
        sources[source.id] = source
    return list(sources.values())


def data_stage_names(recipe: Recipe) -> list[str]:
    """Return the names of the stages whose chunks a version is made from, which its report accounts for."""
    is_used = {
        "conversations": True,
        "answers": recipe.answers.regenerate,
        "tokens": True,
        "states": recipe.states.keep,
    }
    return [name for name in is_used if is_used[name]]


def unskipped(source: Source, snapshot: Snapshot | None) -> list[Chunk]:
    """Return the snapshot's chunks without those in the dataset's `skip_chunks`."""
    skipped = set(source.settings.skip_chunks)
    return [chunk for chunk in snapshot.chunks if int(chunk.key) not in skipped] if snapshot else []


class Pipeline:
    """A recipe and a store. With `from_scratch`, a new version is not a refresh of the released draft."""

    def __init__(self, recipe: Recipe, store: Store | None = None, from_scratch: bool = False) -> None:
        self.recipe = recipe
        self.store = store or Store()
        self.from_scratch = from_scratch
        self.reread_identity()

    def reread_identity(self) -> None:
        """Look again at who owns the recipe's name, which decides where the records of its sources are stored."""
        self.identity = Identity(self.recipe, self.store)
        self.sources = [self._with_place(source) for source in sources_of(self.recipe)]
        self.prompt_source: Source | None = None
        if settings := self.recipe.evaluation.prompts:
            location = self.recipe.locate(settings.path)
            source = Source("prompts", settings, location, prompts_only=True, key="evaluation.prompts")
            self.prompt_source = self._with_place(source)

    def reopened(self) -> "Pipeline":
        """Return a pipeline for the same recipe and store that has cached nothing, and so sees a changed target."""
        return Pipeline(self.recipe, Store(self.store.url("")), self.from_scratch)

    # What the chunked stages are made from

    @cached_property
    def target(self) -> Target:
        """The target, pinned to its commit or to the checksums of its files."""
        return pin_target(self.recipe, self.store)

    @cached_property
    def answers(self) -> AnswerSpec:
        """All that decides the regenerated answers."""
        settings = pin_defaults(self.store, self.recipe, "answers", "answers").fill("answers", self.recipe.answers)
        sampling = settings.model_dump(include=SAMPLING)
        spec = AnswerSpec(prompts=self._templating.fingerprint, weights=self.target.pin.weights, **sampling)
        return pin_model_changes(self.store, spec, without_secrets(self.recipe.answer_model_changes))

    @cached_property
    def tokens(self) -> TokenSpec:
        """All that decides the tokens."""
        answers = self.answers.fingerprint if self.recipe.answers.regenerate else None
        return self._templating.model_copy(update={"answers": answers})

    @cached_property
    def states(self) -> StateSpec:
        """All that decides the stored hidden states. They may hold more layers than `needed_states`."""
        if not self.recipe.states.keep:
            return self.needed_states
        return pin_stored_layers(self.store, self.needed_states, self.all_digests)

    @cached_property
    def needed_states(self) -> StateSpec:
        """All that decides the hidden states that the draft reads."""

        def is_stored(settings: StateSettings) -> bool:
            return holds_states(self.store, self._state_spec(settings))

        return self._state_spec(pin_state_defaults(self.store, self.recipe, is_stored))

    def _state_spec(self, settings: StateSettings) -> StateSpec:
        pin = self.target.pin
        try:
            layers = layer_ids(settings.layers, pin.num_layers)
        except UserError as error:
            raise UserError(f"{self.recipe.file}: {error}") from None
        return StateSpec(
            tokens=self.tokens.fingerprint,
            weights=pin.weights,
            model_changes=without_secrets(settings.model_changes),
            dtype=self.recipe.target.dtype,
            num_layers=pin.num_layers,
            hidden_size=pin.hidden_size,
            layers=layers,
            codec=settings.codec,
        )

    def pin_specs(self) -> None:
        """Pin the target and the defaults of every chunked stage, so that a mistake in them shows now."""
        _ = self.states  # it depends on all the others

    def folder(self, stage: str) -> str:
        """Return the store path of the folder that holds the chunks of one of `data_stage_names`."""
        folders = {  # only the one that is asked for pins anything
            "conversations": paths.conversations.folder,
            "answers": lambda: paths.chunk.folder(stage, self.answers.fingerprint),
            "tokens": lambda: paths.chunk.folder(stage, self.tokens.fingerprint),
            "states": lambda: paths.chunk.folder(stage, self.states.fingerprint),
        }
        return folders[stage]()

    def artifact(self, stage: str, digest: str) -> Artifact:
        """Return a chunk's result for one of `data_stage_names`, whether or not it is committed."""
        return Artifact(self.store, f"{self.folder(stage)}/{digest}")

    # Chunks and evaluation prompts

    def has_been_read(self, source: Source) -> bool:
        """Return whether the store has a snapshot of the source, however old."""
        return last_snapshot(source, self.store) is not None

    def chunks(self, source: Source) -> list[Chunk]:
        """Return the source's chunks that the stages compute: all that it had when last read, but those left out."""
        left_out = self.left_out()
        return [chunk for chunk in self._all_chunks(source) if chunk.digest not in left_out]

    def left_out(self) -> set[str]:
        """Return the digests of the chunks that the draft does not need, since it was adapted to a fine-tune.

        It reads only records, and pins no target.
        """
        newest = newest_version(self.store, self.recipe.name)
        if not newest or not self._may_refresh or newest.inputs.settings.start != self.recipe.draft.start:
            return set()
        try:
            target = pinned_target(self.recipe, self.store)
        except UserError:  # this machine lacks the target, so the newest version is all that there is to go by
            return newest.inputs.left_out_digests
        if not target or (target.pin.weights == newest.inputs.states.weights and not newest.inputs.left_out):
            return set()
        requested = self._draft_spec(newest.inputs.start, read_rows=False)
        return self._version_planner(read_rows=False).due(requested).inputs.left_out_digests

    def pinned_chunks(self, source: Source) -> list[PinnedChunk]:
        """Return the chunks as training takes them: weighted, and without the rows that repeat an evaluation prompt."""
        return self._pinned(source, self.chunks(source), read_rows=True)

    def _all_chunks(self, source: Source) -> list[Chunk]:
        return unskipped(source, last_snapshot(source, self.store))

    def all_digests(self) -> set[str]:
        """Return the digests of every dataset's chunks, including those that are left out."""
        return {chunk.digest for source in self.sources for chunk in self._all_chunks(source)}

    def _pinned(self, source: Source, chunks: list[Chunk], read_rows: bool) -> list[PinnedChunk]:
        return [
            PinnedChunk(
                **chunk.model_dump(exclude={"absent"}),
                absent=sorted({*chunk.absent, *self.repeats(chunk.digest, self.tokens.answers, read_rows)}),
                weight=source.settings.weight,
                dataset=source.label,
            )
            for chunk in chunks
        ]

    @cached_property
    def prompts(self) -> Prompts | None:
        """`evaluation.prompts` as it was last read."""
        return pinned_prompts(self.prompt_source, self.store) if self.prompt_source else None

    def read_prompts(self) -> None:
        """Read `evaluation.prompts` again if its files have changed."""
        if self.prompt_source:
            self.prompts = pin_prompts(self.prompt_source, self.store)

    def repeats(self, digest: str, answers: str | None, read_rows: bool = True) -> dict[int, str]:
        """Return the ids of a chunk's rows that repeat an evaluation prompt, by row number.

        `answers` is the fingerprint of the answers that hold the chunk's prompts, if those are synthesized.
        Without `read_rows`, it returns only what an earlier call has recorded.
        """
        if not self.prompts:
            return {}
        templating = (lambda: (self.target, self._templating)) if read_rows else None
        return find_contaminated_rows(self.prompts, self.store, digest, answers, templating)

    def is_contaminated(self, version: Version) -> bool:
        """Return whether the version's draft was trained on a row that repeats an evaluation prompt."""
        return self._version_planner(read_rows=True).is_contaminated(version)

    # Versions

    def inputs(self) -> DraftSpec:
        """Return what a draft would be made from now, apart from the draft that a refresh would start from."""
        self.read_prompts()
        return self._draft_spec(self.start(), read_rows=True).leaving_out(self.left_out())

    def start(self) -> str | None:
        """Return the store path of the warm start that `draft.start` names, and pin it if that has not been done."""
        if not self.recipe.draft.start:
            return None
        settings = self._draft_defaults().fill("draft", self.recipe.draft)
        layers = self.needed_states.layers
        return pin_warm_start(self.recipe, self.store, self.versions(), self.target, settings, layers)

    def versions(self) -> list[Version]:
        """Return the recipe's versions, oldest first."""
        return self.identity.versions()

    def current_version(self) -> Version | None:
        """Return the version for today's inputs, or None if it has yet to be made."""
        planner = self._version_planner(read_rows=True)
        if not planner.newest:
            return None
        due = planner.due(self.inputs())
        return planner.newest if due.inputs.fingerprint == planner.newest.inputs.fingerprint else None

    def version(self) -> Version:
        """Return the version for today's inputs, and make it if there is none.

        The newest version stands while the recipe asks for the same, whether it was released, refused or rolled back.
        """
        self.identity.require_name()
        if current := self.current_version():
            return current
        spec, parent = self._version_planner(read_rows=True).due(self.inputs())
        set_apart = self.identity.owner.set_apart if self.identity.owner else []
        return get_or_create_version(self.store, self.recipe.name, spec, parent, set_apart)

    def is_outdated(self, version: Version) -> bool:
        """Return whether the recipe asks for other settings or rows than the version pins. This reads only records."""
        requested = self._draft_spec(version.inputs.start, read_rows=False)
        if requested.request_hash != version.inputs.request_hash or self.left_out() != version.inputs.left_out_digests:
            return True
        return bool(requested.settings.start) != bool(version.inputs.start)

    # Releases

    def releases(self) -> Releases:
        """Return the recipe's release history."""
        return Releases(self.store, self.recipe.name, self.versions(), self.misfit)

    def misfit(self, version: Version) -> str | None:
        """Return why the version's draft cannot be served with the target, or None if it can.

        A machine that lacks the target, or does not own the name, goes by the target of the name's newest version.
        """
        targets = []
        with suppress(UserError):
            if pinned := pinned_target(self.recipe, self.store):
                targets.append(TargetTraits.of_pin(pinned.pin))
        if not targets or self.identity.holder():
            targets.append(TargetTraits.of_inputs(self.versions()[-1].inputs))
        for target in targets:
            if reason := misfit(self.store, version.inputs, target):
                return reason
        return None

    def kept(self) -> set[str]:
        """Return the store paths of the drafts that servers, a rollback or a warm start may need."""
        return self.releases().kept(self.recipe.draft.start)

    def serves(self) -> bool:
        """Return whether this machine evaluates in vLLM."""
        return vllm_usable() if self.recipe.evaluation.serve is None else self.recipe.evaluation.serve

    @cached_property
    def _templating(self) -> TokenSpec:
        """All that decides how a conversation becomes tokens, whoever wrote its answers."""
        max_length = self.recipe.tokens.max_length
        # Only the default is cut to the target's positions: a recipe may know of a stretched RoPE.
        if "max_length" not in self.recipe.tokens.model_fields_set:
            max_length = self.target.context_length(token_defaults(self.store, self.recipe)["max_length"])
        undated = TokenSpec(
            tokenizer=self.target.pin.tokenizer,
            chat_template=self._chat_template(),
            template_options=self.recipe.target.template_options,
            today=date.min,
            max_length=max_length,
        )
        return pin_date(self.store, self.recipe, undated)

    def _chat_template(self) -> str | None:
        """Return the text of the file that `target.chat_template` names."""
        if not self.recipe.target.chat_template:
            return None
        file = Path(self.recipe.locate(self.recipe.target.chat_template))
        try:
            return file.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            problem = getattr(error, "strerror", None) or "it is not UTF-8"
            raise UserError(
                f"{self.recipe.file}: cannot read {file}: {problem}. target.chat_template names a Jinja file."
            ) from None

    def _with_place(self, source: Source) -> Source:
        """Return the source with the name under which this project's records of it are stored."""
        if self.identity.has_old_records:
            return replace(source, place=old_place(source.location))
        return replace(source, place=self.identity.place(source.settings.path))

    def _draft_defaults(self) -> Defaults:
        return pin_defaults(self.store, self.recipe, "draft", "draft", "evaluation")

    def _draft_spec(self, start: str | None, read_rows: bool) -> DraftSpec:
        defaults = self._draft_defaults()
        chunks = [chunk for one in self.sources for chunk in self._pinned(one, self._all_chunks(one), read_rows)]
        return DraftSpec(
            tokens=self.tokens,
            states=self.needed_states,
            stored_layers=None if self.states == self.needed_states else self.states.layers,
            chunks=sorted(chunks, key=lambda chunk: (chunk.digest, chunk.absent, chunk.weight)),
            settings=defaults.fill("draft", self.recipe.draft),
            validation_share=defaults.fill("evaluation", self.recipe.evaluation).validation_share,
            start=start,
            samples=max(source.samples for source in self.sources),
            is_from_0_1=False,
        )

    @property
    def _may_refresh(self) -> bool:
        return self.recipe.refresh.enabled and not self.from_scratch

    def _version_planner(self, read_rows: bool) -> VersionPlanner:
        repeats = partial(self.repeats, read_rows=read_rows)
        return VersionPlanner(self.recipe, self.releases(), self._may_refresh, repeats)
