"""A recipe bound to a store: what each stage is made from, and where its chunks belong.

It knows nothing of Dagster, and imports no torch.
"""

import os
import posixpath
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from hs_assets.answers.spec import AnswerSpec, answers_artifact
from hs_assets.conversations.catalog import Chunk, Snapshot, last_snapshot
from hs_assets.conversations.chunks import conversations_artifact
from hs_assets.conversations.source import Source
from hs_assets.errors import UserError
from hs_assets.evaluation.pointer import Releases
from hs_assets.evaluation.prompts import Prompts, pin_prompts, pinned_prompts
from hs_assets.evaluation.repeats import repeats
from hs_assets.recipe import Recipe
from hs_assets.recipe.secrets import public
from hs_assets.recipe.section import Section
from hs_assets.states.layers import layer_ids
from hs_assets.states.spec import StateSpec, states_artifact
from hs_assets.states.vllm_runtime import vllm_usable
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Record, Store, home
from hs_assets.target.pin import Target, pin_target
from hs_assets.tokens.chunks import tokens_artifact
from hs_assets.tokens.samples import TokenSpec
from hs_assets.training.origin import pin_start
from hs_assets.training.refresh import refresh_of
from hs_assets.training.versions import Inputs, PinnedChunk, Version, list_versions, own_versions, version_for

CHUNKED = ("conversations", "answers", "tokens", "states")
VERSIONED = ("draft", "evaluation", "release")
STAGES = (*CHUNKED, *VERSIONED)
SAMPLING = {"model", "temperature", "top_p", "seed", "max_tokens"}  # the keys of `answers` that decide its results

S = TypeVar("S", bound=Section)


class Defaults(Record):
    """Our defaults on the day of a first run. Kept, so that neither an upgrade nor a new day recomputes anything."""

    today: date
    sections: dict[str, dict[str, Any]]


def sources_of(recipe: Recipe) -> list[Source]:
    sources: dict[str, Source] = {}
    for label, settings in recipe.datasets.items():
        source = Source(label, settings, recipe.locate(settings.path))
        if (twin := sources.setdefault(source.id, source)) is not source:
            raise UserError(f"{recipe.file}: datasets '{twin.label}' and '{label}' read the same rows. Remove one.")
    return list(sources.values())


def chunked_stages(recipe: Recipe) -> list[str]:
    unwanted = {"answers": not recipe.answers.regenerate, "states": not recipe.states.keep}
    return [stage for stage in CHUNKED if not unwanted.get(stage)]


def unskipped(source: Source, snapshot: Snapshot | None) -> list[Chunk]:
    skipped = set(source.settings.skip_chunks)
    return [chunk for chunk in snapshot.chunks if int(chunk.key) not in skipped] if snapshot else []


def written_id(recipe: Recipe, stage: str) -> str:
    """Equal for recipes whose text agrees on what the stage is made from."""
    target = recipe.target.model_dump(exclude_defaults=True, exclude={"trust_remote_code"})
    dtype = target.pop("dtype", None)
    answers = recipe.answers.model_dump(exclude_defaults=True, include=SAMPLING) if recipe.answers.regenerate else None
    tokens = fingerprint(target, recipe.tokens.model_dump(exclude_defaults=True), answers)
    own = recipe.states.model_dump(exclude_defaults=True, exclude={"engine", "engine_args", "gpus", "buffer_gib"})
    states = fingerprint(tokens, dtype, own, recipe.states.model_changes)
    return {"answers": tokens, "tokens": tokens, "states": states}.get(stage) or fingerprint(recipe.name)


class Pipeline:
    def __init__(self, recipe: Recipe, store: Store | None = None, from_scratch: bool = False) -> None:
        self.recipe, self.store, self.from_scratch = recipe, store or Store(), from_scratch
        self.sources = sources_of(recipe)
        self.recipe_file = os.path.relpath(recipe.file, home())

    @cached_property
    def target(self) -> Target:
        return pin_target(self.recipe, self.store)

    @cached_property
    def answers(self) -> AnswerSpec:
        settings = _with(self._defaults("answers", "answers"), "answers", self.recipe.answers)
        sampling = settings.model_dump(include=SAMPLING)
        return AnswerSpec(prompts=self._templating.fingerprint, weights=self.target.pin.weights, **sampling)

    @cached_property
    def tokens(self) -> TokenSpec:
        answers = self.answers.fingerprint if self.recipe.answers.regenerate else None
        return self._templating.model_copy(update={"answers": answers})

    @cached_property
    def _templating(self) -> TokenSpec:
        defaults = self._defaults("tokens", "tokens")
        length = _with(defaults, "tokens", self.recipe.tokens).max_length
        if "max_length" not in self.recipe.tokens.model_fields_set:  # a recipe may know of a stretched RoPE
            length = self.target.context_length(length)
        return TokenSpec(
            tokenizer=self.target.pin.tokenizer,
            chat_template=self._chat_template(),
            template_options=self.recipe.target.template_options,
            today=defaults.today,
            max_length=length,
        )

    @cached_property
    def states(self) -> StateSpec:
        settings, pin = _with(self._defaults("states", "states"), "states", self.recipe.states), self.target.pin
        try:
            layers = layer_ids(settings.layers, pin.num_layers)
        except UserError as error:
            raise UserError(f"{self.recipe.file}: {error}") from None
        return StateSpec(
            tokens=self.tokens.fingerprint,
            weights=pin.weights,
            model_changes=public(settings.model_changes),
            dtype=self.recipe.target.dtype,
            num_layers=pin.num_layers,
            hidden_size=pin.hidden_size,
            layers=layers,
            codec=settings.codec,
        )

    def inputs(self) -> Inputs:
        """What a draft would be made from now, if from scratch."""
        defaults = self._defaults("draft", "draft", "evaluation")
        self.read_prompts()
        chunks = [chunk for source in self.sources for chunk in self.pinned_chunks(source)]
        return Inputs(
            tokens=self.tokens,
            states=self.states,
            chunks=sorted(chunks, key=lambda chunk: (chunk.digest, chunk.absent, chunk.weight)),
            settings=_with(defaults, "draft", self.recipe.draft),
            validation_share=_with(defaults, "evaluation", self.recipe.evaluation).validation_share,
            start=self.start(),
            recipe_file=self.recipe_file,
        )

    def versions(self) -> list[Version]:
        """Oldest first."""
        return own_versions(list_versions(self.store, self.recipe.name), self.recipe_file)

    def releases(self) -> Releases:
        return Releases(self.store, self.recipe.name, self.versions())

    def version(self) -> Version:
        """The version for today's inputs, made if need be. It goes on from the released draft where it can.

        The newest stands while the recipe asks for the same, whether it was released, refused or rolled back.
        """
        asked, releases, replay = self.inputs(), self.releases(), self.recipe.refresh.replay
        refreshing, parent = self.recipe.refresh.enabled and not self.from_scratch, releases.released
        for newest in list(releases.versions.values())[-1:]:
            if newest.inputs.request == asked.request:
                if not (refresh := newest.inputs.refresh):
                    return newest
                drafts = newest.inputs.draft(self.store), Artifact(self.store, refresh.parent)
                possible = any(draft.committed() for draft in drafts)
                if refreshing and possible and (refresh.replay == replay or newest == parent):
                    return newest
        if refreshing and parent and parent.inputs.terms == asked.terms:
            repeated = {chunk.digest: list(self.repeats(chunk)) for chunk in asked.chunks}
            if refresh := refresh_of(self.store, asked, parent.inputs, replay, repeated):
                inputs = asked.model_copy(update={"refresh": refresh})
                return version_for(self.store, self.recipe.name, inputs, parent.name)
        return version_for(self.store, self.recipe.name, asked)

    def kept(self) -> set[str]:
        """The store paths of the drafts that servers may be loading, a rollback returns to or training starts from."""
        return self.releases().kept(self.recipe.draft.start)

    def chunks(self, source: Source) -> list[Chunk]:
        """The chunks that held rows of the source when it was last read."""
        return unskipped(source, last_snapshot(source, self.store))

    def pinned_chunks(self, source: Source) -> list[PinnedChunk]:
        """The chunks as training takes them: weighted, and without the rows that repeat an evaluation prompt."""
        return [
            PinnedChunk(
                **chunk.model_dump(exclude={"absent"}),
                absent=sorted({*chunk.absent, *self.repeats(chunk)}),
                weight=source.settings.weight,
                dataset=source.label,
            )
            for chunk in self.chunks(source)
        ]

    @cached_property
    def prompts(self) -> Prompts | None:
        """`evaluation.prompts` as it was last read."""
        return pinned_prompts(source, self.store) if (source := self._prompt_source()) else None

    def read_prompts(self) -> None:
        if source := self._prompt_source():
            self.prompts = pin_prompts(source, self.store)

    def repeats(self, chunk: Chunk) -> dict[int, str]:
        """The ids of the chunk's rows that repeat an evaluation prompt, by row number."""
        if not self.prompts or not self.artifact("conversations", chunk.digest).committed():
            return {}
        return repeats(self.prompts, self.store, chunk.digest, lambda: (self.target, self._templating))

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
        settings = _with(self._defaults("draft", "draft", "evaluation"), "draft", self.recipe.draft)
        return pin_start(self.recipe, self.store, self.versions(), self.target, settings, self.states.layers)

    def _prompt_source(self) -> Source | None:
        settings = self.recipe.evaluation.prompts
        return Source("prompts", settings, self.recipe.locate(settings.path), prompts_only=True) if settings else None

    def _defaults(self, stage: str, *sections: str) -> Defaults:
        values = {name: type(getattr(self.recipe, name))().model_dump() for name in sections}
        path = f"defaults/{stage}-{written_id(self.recipe, stage)}.json"
        return self.store.publish(path, Defaults(today=date.today(), sections=values))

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


def _with(defaults: Defaults, name: str, section: S) -> S:
    return type(section)(**defaults.sections[name] | section.model_dump(exclude_unset=True))
