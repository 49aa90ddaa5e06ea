"""A recipe bound to a store: what each stage is made from, and where its chunks belong.

It knows nothing of Dagster, and imports no torch.
"""

import posixpath
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path

from hs_assets.conversations.catalog import Chunk, Snapshot, last_snapshot
from hs_assets.conversations.chunks import conversations_artifact
from hs_assets.conversations.source import Source
from hs_assets.engines.vllm.installation import vllm_usable
from hs_assets.identity.recipe import Identity
from hs_assets.identity.unowned import old_place
from hs_assets.pipeline.defaults import SAMPLING, Defaults, pin_date, pin_defaults, pin_model_changes, token_defaults
from hs_assets.recipe import Recipe
from hs_assets.registry.decontamination import find_contaminated_rows, recorded_contaminated_rows
from hs_assets.registry.eval_prompts import Prompts, pin_prompts, pinned_prompts
from hs_assets.registry.fit import TargetTraits, misfit
from hs_assets.registry.history import refresh_lost_ground
from hs_assets.registry.refresh import plan_refresh
from hs_assets.registry.releases import Releases
from hs_assets.registry.versions import DraftSpec, PinnedChunk, Refresh, Version, get_or_create_version
from hs_assets.registry.warm_start import pin_warm_start
from hs_assets.states.layers import layer_ids
from hs_assets.store.artifacts import Artifact
from hs_assets.store.specs import AnswerSpec, StateSpec, TokenSpec, answers_artifact, states_artifact, tokens_artifact
from hs_assets.store.store import Store
from hs_assets.target.pin import Target, pin_target, pinned_target
from hs_assets.utils.errors import UserError
from hs_assets.utils.secrets import without_secrets

CHUNKED_NAMES = ("conversations", "answers", "tokens", "states")
VERSIONED_NAMES = ("draft", "evaluation", "release")
STAGE_NAMES = (*CHUNKED_NAMES, *VERSIONED_NAMES)


def sources_of(recipe: Recipe) -> list[Source]:
    sources: dict[str, Source] = {}
    for label, settings in recipe.datasets.items():
        source = Source(label, settings, recipe.locate(settings.path))
        if (twin := sources.setdefault(source.id, source)) is not source:
            raise UserError(f"{recipe.file}: datasets '{twin.label}' and '{label}' read the same rows. Remove one.")
    return list(sources.values())


def data_stage_names(recipe: Recipe) -> list[str]:
    unwanted = {"answers": not recipe.answers.regenerate, "states": not recipe.states.keep}
    return [stage for stage in CHUNKED_NAMES if not unwanted.get(stage)]


def unskipped(source: Source, snapshot: Snapshot | None) -> list[Chunk]:
    skipped = set(source.settings.skip_chunks)
    return [chunk for chunk in snapshot.chunks if int(chunk.key) not in skipped] if snapshot else []


class Pipeline:
    def __init__(self, recipe: Recipe, store: Store | None = None, from_scratch: bool = False) -> None:
        self.recipe, self.store, self.from_scratch = recipe, store or Store(), from_scratch
        self.reread_identity()

    def reread_identity(self) -> None:
        """Look again at who owns the recipe's name, and so at where the records of its sources are filed."""
        self.identity = Identity(self.recipe, self.store)
        self.sources = [self._filed(source) for source in sources_of(self.recipe)]
        self.prompt_source: Source | None = None
        if settings := self.recipe.evaluation.prompts:
            source = Source("prompts", settings, self.recipe.locate(settings.path), prompts_only=True)
            self.prompt_source = self._filed(source)

    @cached_property
    def target(self) -> Target:
        return pin_target(self.recipe, self.store)

    @cached_property
    def answers(self) -> AnswerSpec:
        settings = pin_defaults(self.store, self.recipe, "answers", "answers").fill("answers", self.recipe.answers)
        sampling = settings.model_dump(include=SAMPLING)
        spec = AnswerSpec(prompts=self._templating.fingerprint, weights=self.target.pin.weights, **sampling)
        return pin_model_changes(self.store, spec, without_secrets(self.recipe.answer_model_changes))

    @cached_property
    def tokens(self) -> TokenSpec:
        answers = self.answers.fingerprint if self.recipe.answers.regenerate else None
        return self._templating.model_copy(update={"answers": answers})

    @cached_property
    def _templating(self) -> TokenSpec:
        length = self.recipe.tokens.max_length
        if "max_length" not in self.recipe.tokens.model_fields_set:  # a recipe may know of a stretched RoPE
            length = self.target.context_length(token_defaults(self.store, self.recipe)["max_length"])
        undated = TokenSpec(
            tokenizer=self.target.pin.tokenizer,
            chat_template=self._chat_template(),
            template_options=self.recipe.target.template_options,
            today=date.min,
            max_length=length,
        )
        return pin_date(self.store, self.recipe, undated)

    @cached_property
    def states(self) -> StateSpec:
        settings = pin_defaults(self.store, self.recipe, "states", "states").fill("states", self.recipe.states)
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

    def inputs(self) -> DraftSpec:
        """Return what a draft would be made from now, if from scratch."""
        self.read_prompts()
        return self._inputs(self.start(), read_rows=True)

    def is_outdated(self, version: Version) -> bool:
        """Return whether the recipe asks for other settings or rows than the version pins. Reads only records."""
        asked = self._inputs(version.inputs.start, read_rows=False)
        return asked.request_hash != version.inputs.request_hash or bool(asked.settings.start) != bool(
            version.inputs.start
        )

    def _inputs(self, start: str | None, read_rows: bool) -> DraftSpec:
        defaults = self._draft_defaults()
        chunks = [chunk for source in self.sources for chunk in self.pinned_chunks(source, read_rows)]
        return DraftSpec(
            tokens=self.tokens,
            states=self.states,
            chunks=sorted(chunks, key=lambda chunk: (chunk.digest, chunk.absent, chunk.weight)),
            settings=defaults.fill("draft", self.recipe.draft),
            validation_share=defaults.fill("evaluation", self.recipe.evaluation).validation_share,
            start=start,
        )

    def versions(self) -> list[Version]:
        """Oldest first."""
        return self.identity.versions()

    def releases(self) -> Releases:
        return Releases(self.store, self.recipe.name, self.versions(), self.misfit)

    def misfit(self, version: Version) -> str | None:
        """Return why the version's draft cannot be served with the target, or None if it can.

        A machine that lacks the target, or the name, goes by the target of the name's newest version.
        """
        targets = []
        with suppress(UserError):
            if pinned := pinned_target(self.recipe, self.store):
                targets.append(TargetTraits.of_pin(pinned.pin))
        if not targets or self.identity.holder():
            targets.append(TargetTraits.of_inputs(self.versions()[-1].inputs))
        return next(filter(None, (misfit(version.inputs, target) for target in targets)), None)

    def version(self) -> Version:
        """Return the version for today's inputs, made if need be. It goes on from the released draft where it can.

        The newest stands while the recipe asks for the same, whether it was released, refused or rolled back.
        """
        self.identity.require_name()
        asked, releases = self.inputs(), self.releases()
        newest = next(reversed(releases.versions.values()), None)
        if newest and self._stands(newest, asked, releases):
            return newest
        if (parent := releases.released) and (refresh := self._refresh(asked, parent, releases)):
            return self._version_for(asked.model_copy(update={"refresh": refresh}), parent.name)
        return self._version_for(asked)

    @property
    def _may_refresh(self) -> bool:
        return self.recipe.refresh.enabled and not self.from_scratch

    def _stands(self, newest: Version, asked: DraftSpec, releases: Releases) -> bool:
        """Return whether the newest version meets the request. A refresh must still be wanted, and possible."""
        if newest.inputs.request_hash != asked.request_hash:
            return False
        if not (refresh := newest.inputs.refresh):
            return True
        drafts = newest.inputs.draft(self.store), Artifact(self.store, refresh.parent)
        is_possible = any(draft.committed() for draft in drafts)
        is_wanted = refresh.replay == self.recipe.refresh.replay or newest == releases.released
        return self._may_refresh and is_possible and is_wanted

    def _refresh(self, asked: DraftSpec, parent: Version, releases: Releases) -> Refresh | None:
        """Return how to meet the request from the parent's draft, or None if training must start from scratch."""
        if not self._may_refresh or parent.inputs.config_hash != asked.config_hash:
            return None
        repeated = {chunk.digest: list(self.repeats(chunk)) for chunk in asked.chunks}
        refresh = plan_refresh(self.store, asked, parent.inputs, self.recipe.refresh.replay, repeated)
        if refresh and refresh.new_rows and refresh_lost_ground(releases, self.recipe.release.tolerance):
            return None
        return refresh

    def _version_for(self, inputs: DraftSpec, parent: str | None = None) -> Version:
        set_apart = self.identity.owner.set_apart if self.identity.owner else []
        return get_or_create_version(self.store, self.recipe.name, inputs, parent, set_apart)

    def kept(self) -> set[str]:
        """The store paths of the drafts that servers may be loading, a rollback returns to or training starts from."""
        return self.releases().kept(self.recipe.draft.start)

    def chunks(self, source: Source) -> list[Chunk]:
        """The chunks that held rows of the source when it was last read."""
        return unskipped(source, last_snapshot(source, self.store))

    def pinned_chunks(self, source: Source, read_rows: bool = True) -> list[PinnedChunk]:
        """The chunks as training takes them: weighted, and without the rows that repeat an evaluation prompt."""
        return [
            PinnedChunk(
                **chunk.model_dump(exclude={"absent"}),
                absent=sorted({*chunk.absent, *self.repeats(chunk, read_rows)}),
                weight=source.settings.weight,
                dataset=source.label,
            )
            for chunk in self.chunks(source)
        ]

    @cached_property
    def prompts(self) -> Prompts | None:
        """`evaluation.prompts` as it was last read."""
        return pinned_prompts(source, self.store) if (source := self.prompt_source) else None

    def read_prompts(self) -> None:
        if source := self.prompt_source:
            self.prompts = pin_prompts(source, self.store)

    def repeats(self, chunk: Chunk, read_rows: bool = True) -> dict[int, str]:
        """The ids of the chunk's rows that repeat an evaluation prompt, by row number.

        Without `read_rows`, it gives only what an earlier call has recorded.
        """
        if not self.prompts or not self.artifact("conversations", chunk.digest).committed():
            return {}
        if not read_rows:
            return recorded_contaminated_rows(self.prompts, self.store, chunk.digest)
        return find_contaminated_rows(self.prompts, self.store, chunk.digest, lambda: (self.target, self._templating))

    def serves(self) -> bool:
        """Whether this machine evaluates in vLLM."""
        return vllm_usable() if self.recipe.evaluation.serve is None else self.recipe.evaluation.serve

    def artifact(self, stage: str, digest: str) -> Artifact:
        if stage == "conversations":
            return conversations_artifact(self.store, digest)
        if stage == "answers":
            return answers_artifact(self.store, self.answers, digest)
        if stage == "tokens":
            return tokens_artifact(self.store, self.tokens, digest)
        return states_artifact(self.store, self.states, digest)

    def folder(self, stage: str) -> str:
        """The store path that holds a chunked stage's artifacts."""
        return posixpath.dirname(self.artifact(stage, "").path)

    def start(self) -> str | None:
        """The store path of the draft that `draft.start` names, which is pinned if need be."""
        if not self.recipe.draft.start:
            return None
        settings = self._draft_defaults().fill("draft", self.recipe.draft)
        return pin_warm_start(self.recipe, self.store, self.versions(), self.target, settings, self.states.layers)

    def _filed(self, source: Source) -> Source:
        if self.identity.has_old_records:
            return replace(source, place=old_place(source.location))
        return replace(source, place=self.identity.place(source.settings.path))

    def _draft_defaults(self) -> Defaults:
        return pin_defaults(self.store, self.recipe, "draft", "draft", "evaluation")

    def _chat_template(self) -> str | None:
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
