"""Run a candidate and the released draft over the same tokens, with the target's own choices as the judge."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

from hs_assets.drafts.method import Draft
from hs_assets.drafts.methods import load_draft
from hs_assets.evaluation.acceptance import ROWS_AT_ONCE
from hs_assets.evaluation.counts import summary
from hs_assets.evaluation.paired import compare
from hs_assets.evaluation.pointer import Comparison
from hs_assets.evaluation.served import Bench
from hs_assets.hardware import default_device, draft_dtype, upload
from hs_assets.pipeline import Pipeline
from hs_assets.progress import Progress
from hs_assets.release.findings import EARLIER, OVERALL, Answer, Findings
from hs_assets.states.engine import states_of
from hs_assets.states.shards import Batch
from hs_assets.store.fingerprints import fingerprint
from hs_assets.target.weights import read_parts
from hs_assets.tokens.samples import Sampler
from hs_assets.training.corpus import Corpus, pack
from hs_assets.training.launch import Job
from hs_assets.training.live import InProcess, Live
from hs_assets.training.origin import FILES
from hs_assets.training.refresh import learnt_by
from hs_assets.training.versions import Inputs

SHOWN_PROMPT, SHOWN_ANSWER = 200, 300  # tokens


@dataclass
class Entry:
    """A sample. Those of one conversation are one prompt to the test."""

    prompt: Any  # a chunk's digest and a row, or a place among the evaluation prompts
    groups: list[str]
    generated: bool = False
    ids: Any = None
    mask: Any = None


class Contest:
    def __init__(self, pipeline: Pipeline, candidate: Inputs, released: Inputs | None, progress: Progress) -> None:
        self._pipeline, self._inputs, self._released, self._progress = pipeline, candidate, released, progress
        self._store, self._device = pipeline.store, default_device()
        self._dtype = draft_dtype(candidate.states.dtype, self._device)
        self._batch_tokens = 8192 if self._device.type == "cuda" else 1024
        self._parts, self._sampler = read_parts(pipeline.target), Sampler.load(pipeline.target, candidate.tokens)
        self._drafts = [self._load(inputs) for inputs in (candidate, released) if inputs]

    @torch.no_grad()
    def run(self) -> tuple[Findings, list[Comparison]]:
        tallies: dict[object, Any] = defaultdict(int)
        groups: dict[object, list[str]] = {}
        shown: tuple[tuple[bool, int], Entry, np.ndarray] | None = None
        positions = np.arange(max(draft.steps for draft in self._drafts) + 1)
        for entry, runs, literal in self._play(self._batches(self._asked())):
            tallies[entry.prompt] += (runs[:, :, None] >= positions).sum(1)
            groups[entry.prompt] = entry.groups
            merit = entry.generated, min(int(entry.mask.sum()), SHOWN_ANSWER // 2)
            shown = shown if shown and shown[0] >= merit else (merit, entry, literal)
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
        if not self._released:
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

    def _asked(self) -> list[Entry]:
        """The target's greedy answers to `evaluation.prompts`."""
        pipeline, inputs = self._pipeline, self._inputs
        if not pipeline.prompts:
            return []
        length, steps = inputs.tokens.max_length, inputs.settings.steps
        engine: Any = None  # generating captures no states
        bench = Bench(pipeline.recipe, pipeline.target, self._sampler, length, steps, engine, self._progress)
        generations, categories = bench.generations(pipeline.prompts.rows, pipeline.serves())
        entries = []
        for place, (generation, category) in enumerate(zip(generations, categories, strict=True)):
            ids = np.array(generation.prompt + generation.answer, np.int32)
            groups = [OVERALL, f"prompts {category:.40}" if len(set(categories)) > 1 else "prompts"]
            entries.append(Entry(place, groups, True, ids, np.arange(len(ids)) >= len(generation.prompt)))
        return [entry for entry in entries if entry.mask.sum() > 1]

    def _batches(self, asked: list[Entry]) -> Iterator[tuple[list[Entry], Batch, list[int]]]:
        """With the layers that each holds. The target is loaded only for states that the store lacks."""
        stored, recipe = self._inputs.states.layers, self._pipeline.recipe
        layers = sorted({layer for draft in self._drafts for layer in draft.layers or stored})
        live = not (recipe.states.keep and set(layers) <= set(stored))
        inputs = self._inputs.model_copy(update={"states": self._inputs.states.model_copy(update={"layers": layers})})
        job, feed = Job(self._store, recipe, self._pipeline.target, inputs), None
        with ExitStack() as stack:
            if live or asked:
                engine = stack.enter_context(closing(job.engine(shares_card=True)))
                feed = Live(self._store, inputs, InProcess(engine), job.buffer_bytes) if live else None
            corpus = Corpus(self._store, self._inputs, feed)
            held, lengths = self._held_out(corpus), np.array([len(entry.ids) for entry in asked])
            self._progress.start("release", len(held) + len(asked), "samples")
            for own in (
                pack(np.arange(len(asked)), lengths, min(engine.batch_tokens, self._batch_tokens)) if asked else ()
            ):
                entries = [asked[place] for place in own]
                states = states_of(engine, [entry.ids for entry in entries]).to(self._device, self._dtype)
                ids, mask = np.concatenate([e.ids for e in entries]), np.concatenate([e.mask for e in entries])
                yield entries, Batch(lengths[own], ids, mask, states), layers
            packs = pack(np.array(list(held)), corpus.lengths, min(corpus.feed.piece_tokens, self._batch_tokens))
            for own, batch in zip(packs, corpus.read(packs, self._device, self._dtype), strict=True):
                yield [held[number] for number in own], batch, layers if live else stored

    def _play(self, batches: Iterable[tuple[list[Entry], Batch, list[int]]]) -> Iterator[tuple[Entry, Any, Any]]:
        """For each sample, [drafts, tokens]: how many are accepted of a draft made after that token, or -1.

        And the same for the candidate, counting only those that the text goes on with.
        """
        head = None
        for entries, batch, layers in batches:
            head = head or self._parts.head.select(slice(None), self._device, self._dtype)
            proposed = []
            for draft in self._drafts:
                columns = [*map(layers.index, draft.layers or layers), -1]
                own = Batch(batch.lengths, batch.input_ids, batch.loss_mask, batch.states[:, columns])
                proposed.append(draft.to(self._device, self._dtype).propose(own))
            rows = np.unique(np.concatenate([proposals.judges.ravel() for proposals in proposed]))
            choices, blocks = np.full(len(batch.input_ids), -1), upload(rows, self._device).split(ROWS_AT_ONCE)
            choices[rows] = torch.cat([head(batch.states[block, -1]).argmax(-1) for block in blocks]).cpu().numpy()
            literal = np.where(choices == np.roll(batch.input_ids, -1), choices, -1)
            runs = np.full((len(proposed) + 1, len(choices)), -1)
            for line, proposals, due in zip(
                runs, [*proposed, proposed[0]], [*[choices] * len(proposed), literal], strict=True
            ):
                right = (proposals.tokens.cpu().numpy() == due[proposals.judges]) & proposals.valid
                started = proposals.valid[:, 0]
                line[proposals.judges[started, 0]] = np.logical_and.accumulate(right[started], 1).sum(1)
            for entry, end, length in zip(entries, np.cumsum(batch.lengths), batch.lengths, strict=True):
                span = slice(end - length, end)
                entry.ids, entry.mask = batch.input_ids[span].copy(), batch.loss_mask[span].copy()
                yield entry, runs[:-1, span], runs[-1, span]
            self._progress.advance(len(entries))

    def _answer(self, entry: Entry, runs: np.ndarray) -> Answer:
        """The first answer, walked as a server would: a token of the target's, then those accepted after it."""
        first = int(entry.mask.argmax())
        ids = entry.ids[first : first + min(SHOWN_ANSWER, int(np.append(entry.mask[first:], False).argmin()))].tolist()
        accepted: list[bool] = []
        while len(accepted) < len(ids):
            accepted += [False, *[True] * runs[first + len(accepted)]]
        decode, spans, end, written = self._sampler.tokenizer.decode, [], 0, 0
        for drafted, own in groupby(accepted[: len(ids)]):
            end += len(list(own))
            text = decode(ids[:end]).rstrip("\ufffd")  # a token may end inside a character
            spans.append((text[written:], drafted))
            written = len(text)
        prompt = "…" * (first > SHOWN_PROMPT) + decode(entry.ids[max(0, first - SHOWN_PROMPT) : first].tolist())
        row = None if entry.generated else entry.prompt
        return Answer(group=entry.groups[1], row=row, prompt=prompt, spans=spans)
