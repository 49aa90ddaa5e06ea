"""Run a candidate and the released draft over the same tokens, with the target's own choices as the judge."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from hs_assets.drafts.method import Draft
from hs_assets.drafts.methods import load_draft
from hs_assets.drafts.mtp import Mtp
from hs_assets.drafts.mtp_layouts import plan_heads
from hs_assets.evaluation.acceptance import accepted_runs, first_choices
from hs_assets.evaluation.counts import summary
from hs_assets.evaluation.generations import Generation, captured, put_aside
from hs_assets.evaluation.paired import compare
from hs_assets.evaluation.pointer import Comparison
from hs_assets.evaluation.served import Bench
from hs_assets.hardware import default_device, draft_dtype
from hs_assets.pipeline import Pipeline
from hs_assets.progress import Progress
from hs_assets.release.findings import EARLIER, OVERALL, Answer, Findings
from hs_assets.states.shards import Batch
from hs_assets.store.fingerprints import fingerprint
from hs_assets.target.weights import TargetParts, read_parts
from hs_assets.training.corpus import Corpus, pack
from hs_assets.training.launch import Job
from hs_assets.training.live import InProcess, Live
from hs_assets.training.origin import FILES
from hs_assets.training.refresh import learnt_by
from hs_assets.training.versions import Inputs

SHOWN_PROMPT, SHOWN_ANSWER = 200, 300  # tokens


@dataclass(frozen=True)
class Entry:
    """A sample. Those of one conversation are one prompt to the test."""

    prompt: Any  # a chunk's digest and a row, or a place among the evaluation prompts
    groups: list[str]
    generated: bool = False


Round = tuple[list[Entry], Batch, list[int]]  # with the layers that the batch holds


class Contest:
    def __init__(
        self, pipeline: Pipeline, candidate: Inputs, released: Inputs | None, meets_shipped: bool, progress: Progress
    ) -> None:
        """With `meets_shipped` and nothing `released`, the rival of an MTP head is the target's own, if it has one."""
        self._pipeline, self._inputs, self._released, self._progress = pipeline, candidate, released, progress
        self._store, self._device = pipeline.store, default_device()
        self._dtype = draft_dtype(candidate.states.dtype, self._device)
        self._batch_tokens = 8192 if self._device.type == "cuda" else 1024
        self._parts, self._bench = (
            read_parts(pipeline.target),
            Bench(pipeline.recipe, pipeline.target, candidate, progress),
        )
        own = self._load(candidate)
        rival = self._load(released) if released else _shipped_head(own, self._parts) if meets_shipped else None
        self._drafts = [own, rival] if rival else [own]

    @torch.no_grad()
    def run(self) -> tuple[Findings, list[Comparison]]:
        tallies: dict[object, Any] = defaultdict(int)
        groups: dict[object, list[str]] = {}
        shown: tuple[tuple[bool, int], Entry, np.ndarray, np.ndarray, np.ndarray] | None = None
        positions = np.arange(max(draft.steps for draft in self._drafts) + 1)
        for entry, ids, mask, runs, literal in self._play(self._rounds()):
            tallies[entry.prompt] += (runs[:, :, None] >= positions).sum(1)
            groups[entry.prompt] = entry.groups
            merit = entry.generated, min(int(mask.sum()), SHOWN_ANSWER // 2)
            shown = shown if shown and shown[0] >= merit else (merit, entry, ids, mask, literal)
        assert shown
        both, members = np.stack(list(tallies.values()), 1), defaultdict(list)
        for place, names in enumerate(groups.values()):
            for name in names:
                members[name].append(place)
        if len(members.get(EARLIER, ())) == len(tallies):
            del members[EARLIER]
        named = {name: np.array(members[name]) for name in sorted(members, key=lambda n: (n != OVERALL, n))}
        own = both[0, :, : self._drafts[0].steps + 1]
        findings = Findings(
            groups={name: summary(own[places]) for name, places in named.items() if name != EARLIER},
            answer=self._answer(*shown[1:]),
        )
        if len(self._drafts) == 1:
            return findings, []
        if len({draft.method for draft in self._drafts}) == 1:  # to draft fewer at a time is no loss
            both = both[..., : min(draft.steps for draft in self._drafts) + 1]
        return findings, compare(both[0], both[1], named, self._pipeline.recipe.release.tolerance)

    def _load(self, inputs: Inputs) -> Draft:
        stored = inputs.draft(self._store)
        for name in FILES:
            stored.open(name).close()  # checks it
        return load_draft(self._store.url(stored.folder()), self._parts, inputs.settings)

    def _held_out(self, corpus: Corpus) -> dict[int, Entry]:
        """Of each dataset, the first of the validation split by a hash: so nearly the same from night to night."""
        lesson, numbers, chunks = corpus.lesson, corpus.validation, self._inputs.chunks
        before = {chunk.digest: set(chunk.absent) for chunk in self._released.chunks} if self._released else {}
        if self._released:  # with another validation_share, it may have learnt some
            unseen = numbers[~lesson.among(learnt_by(self._released.draft(self._store)))[numbers]]
            numbers = unseen if len(unseen) else numbers
        datasets = defaultdict(list)
        for number in numbers.tolist():
            chunk, row = chunks[lesson.chunk_of[number]], int(lesson.rows[number])
            earlier = [EARLIER] if chunk.digest in before and row not in before[chunk.digest] else []
            entry = Entry((chunk.digest, row), [OVERALL, f"dataset {chunk.dataset}", *earlier])
            datasets[chunk.dataset].append((fingerprint(entry.prompt), number, entry))
        most = self._pipeline.recipe.release.samples
        return {number: entry for own in datasets.values() for _, number, entry in sorted(own)[:most]}

    def _asked(self) -> tuple[list[Entry], list[Generation]]:
        """The target's greedy answers to `evaluation.prompts`."""
        if not (prompts := self._pipeline.prompts):
            return [], []
        generations, categories = self._bench.generations(prompts.rows, self._pipeline.serves())
        names = [f"prompts {category:.40}" if len(set(categories)) > 1 else "prompts" for category in categories]
        places = [place for place, generation in enumerate(generations) if len(generation.answer) > 1]
        return [Entry(place, [OVERALL, names[place]], True) for place in places], [generations[n] for n in places]

    def _rounds(self) -> Iterator[Round]:
        """The target is loaded only for states that the store lacks."""
        stored, keep = self._inputs.states.layers, self._pipeline.recipe.states.keep
        layers = sorted({layer for draft in self._drafts for layer in draft.layers or stored})
        live = not (keep and set(layers) <= set(stored))
        if not keep:  # the target shares the device with a draft, as it did in training
            yield from self._computed(layers, live, shares_card=True)
            return
        with TemporaryDirectory() as folder:
            computed = self._computed(layers, live, shares_card=False)
            for entries, load in [(own, put_aside(batch, folder, self._dtype)) for own, batch, _ in computed]:
                yield entries, load(), layers
        if not live:
            yield from self._read(Corpus(self._store, self._inputs), stored)

    def _computed(self, layers: list[int], live: bool, shares_card: bool) -> Iterator[Round]:
        """The answers to the evaluation prompts and, if `live`, the held-out samples."""
        entries, generations = self._asked()
        if not (entries or live):
            return
        inputs = self._inputs.model_copy(update={"states": self._inputs.states.model_copy(update={"layers": layers})})
        job = Job(self._store, self._pipeline.recipe, self._pipeline.target, inputs)
        with closing(job.engine(shares_card)) as engine:
            for group, batch in captured(generations, engine, min(engine.batch_tokens, self._batch_tokens)):
                yield (
                    [entries[n] for n in group],
                    replace(batch, states=batch.states.to(self._device, self._dtype)),
                    layers,
                )
            if live:
                feed = Live(self._store, inputs, InProcess(engine), job.buffer_bytes)
                yield from self._read(Corpus(self._store, self._inputs, feed), layers)

    def _read(self, corpus: Corpus, layers: list[int]) -> Iterator[Round]:
        held = self._held_out(corpus)
        self._progress.start("release", len(held), "samples")
        packs = pack(np.array(list(held)), corpus.lengths, min(corpus.feed.piece_tokens, self._batch_tokens))
        for own, batch in zip(packs, corpus.read(packs, self._device, self._dtype), strict=True):
            yield [held[number] for number in own], batch, layers
            self._progress.advance(len(own))

    def _play(self, rounds: Iterable[Round]) -> Iterator[tuple[Entry, np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Each sample with its tokens, its mask and its `accepted_runs`, [drafts, tokens].

        And last the candidate's runs, counting only the tokens that the text goes on with.
        """
        head = None
        for entries, batch, layers in rounds:
            head = head or self._parts.head.select(slice(None), self._device, self._dtype)
            proposed = []
            for draft in self._drafts:
                own = replace(batch, states=batch.states[:, [*map(layers.index, draft.layers or layers), -1]])
                proposed.append(draft.to(self._device, self._dtype).propose(own))
            choices = first_choices(head, batch, np.concatenate([one.judges.ravel() for one in proposed]))
            runs = np.stack([accepted_runs(proposals, choices) for proposals in proposed])
            literal = accepted_runs(proposed[0], np.where(choices == np.roll(batch.input_ids, -1), choices, -1))
            for entry, end, length in zip(entries, np.cumsum(batch.lengths), batch.lengths, strict=True):
                span = slice(end - length, end)
                yield entry, batch.input_ids[span], batch.loss_mask[span], runs[:, span], literal[span]

    def _answer(self, entry: Entry, sample: np.ndarray, mask: np.ndarray, runs: np.ndarray) -> Answer:
        """The first answer, walked as a server would: a token of the target's, then those accepted after it."""
        first = int(mask.argmax())
        ids = sample[first : first + min(SHOWN_ANSWER, int(np.append(mask[first:], False).argmin()))].tolist()
        accepted: list[bool] = []
        while len(accepted) < len(ids):
            accepted += [False, *[True] * runs[first + len(accepted)]]
        decode, spans, end, written = self._bench.sampler.tokenizer.decode, [], 0, 0
        for drafted, own in groupby(accepted[: len(ids)]):
            end += len(list(own))
            text = decode(ids[:end]).rstrip("\ufffd")  # a token may end inside a character
            spans.append((text[written:], drafted))
            written = len(text)
        prompt = "…" * (first > SHOWN_PROMPT) + decode(sample[max(0, first - SHOWN_PROMPT) : first].tolist())
        row = None if entry.generated else entry.prompt
        return Answer(group=entry.groups[1], row=row, prompt=prompt, spans=spans)


def _shipped_head(candidate: Draft, target: TargetParts) -> Draft | None:
    """As the target is served without any draft of ours."""
    if not (isinstance(candidate, Mtp) and candidate.plan.shipped and target.files):
        return None
    config = plan_heads(target.files.config(), target.files.names, None).config
    head = Mtp(target, config, candidate.vocabulary, candidate.settings)
    head.load_shipped()
    return head
