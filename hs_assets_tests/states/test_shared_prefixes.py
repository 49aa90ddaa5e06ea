"""Samples that share prefixes, against the plain reference: every sample captured and trained by itself."""

from collections import Counter
from contextlib import closing
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from hs_assets.api import Samples
from hs_assets.engines.capture import SynchronousEngine
from hs_assets.recipe.draft import DraftSettings
from hs_assets.registry.refresh import rows_seen_by
from hs_assets.registry.versions import DraftSpec, PinnedChunk
from hs_assets.stages.compaction import replace_without, rewrite_tokens
from hs_assets.states.capture import MAX_REPETITION, capture
from hs_assets.states.codec import ERROR_BOUNDS
from hs_assets.states.compaction import rewrite_states
from hs_assets.states.shards import Batch, EncodedBatch, Shard, codec_of
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.specs import StateSpec, TokenSpec, states_artifact, tokens_artifact
from hs_assets.store.store import Store
from hs_assets.tokens.chunks import StoredSample, write_samples
from hs_assets.tokens.prefix_tree import MIN_SHARED_TOKENS, answer_bounds
from hs_assets.tools.stored_states import export_states
from hs_assets.tools.verify import verify
from hs_assets.training.dataset import DraftDataset
from hs_assets.training.online import InProcessProvider, OnlineLoader
from hs_assets.training.split import Split
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.drafts import make_batch, make_draft
from hs_assets_tests.support.request_log import request_log
from hs_assets_tests.support.stores import captured, collect, flip, live_states, text_of
from hs_assets_tests.support.tiny import ROOT
from hs_assets_tests.support.torch_engine import one_at_a_time
from hs_assets_tests.support.training import trained

CPU = torch.device("cpu")
TOKENS = TokenSpec(tokenizer="", chat_template=None, template_options={}, today=date.min, max_length=4096)
SIZES = {"num_layers": 4, "hidden_size": 8, "layers": [1]}
STATES = StateSpec(tokens=TOKENS.fingerprint, weights="", dtype="float32", codec="bf16", **SIZES)


def states_of(input_ids):
    """A causal stand-in for a target: a token's states depend on every token up to it."""
    history = np.cumsum(input_ids * np.arange(1, len(input_ids) + 1))
    return torch.tensor(history[:, None, None] * np.arange(1, 17).reshape(2, 8) % 251 + 1.0, dtype=torch.float32)


class Forward:
    batch_tokens = 400

    def __init__(self, room=10**6):
        self.room = room
        self.computed = []

    def __call__(self, samples):
        if sum(map(len, samples)) > self.room:
            raise torch.OutOfMemoryError
        self.computed += [tuple(ids) for ids in samples]
        return torch.cat([states_of(ids) for ids in samples])


def sample_of(row, input_ids, answer_start, split=0.5):
    mask = (np.arange(len(input_ids)) >= answer_start).astype(np.int8)
    return StoredSample(row, str(row), split, np.array(input_ids, np.int32), mask)


def random_samples(random):
    """Samples that continue, repeat, cut or branch off earlier ones, with answers that may touch or overlap theirs."""
    samples = []
    for row in range(40):
        earlier = samples[random.integers(row)] if row and random.random() < 0.85 else None
        history = earlier.input_ids if earlier else []
        if random.random() < 0.3:
            history = history[: random.integers(len(history) + 1)]
        added = random.integers(3, size=random.choice([0, 5, 90]) if len(history) > 4 else 70)
        input_ids = [*history, *added]
        answer_start = min(len(input_ids) - 2, len(history) + random.choice([-3, 0, 1, 2]))
        split = earlier.split if earlier and random.random() < 0.9 else random.random()
        samples.append(sample_of(row, input_ids, answer_start, split))
    return samples


def requests(conversations, turns, rewritten=False):
    """A log whose conversations follow one system prompt. If `rewritten`, no request is a prefix of the next."""
    samples = []
    for turn in range(1, turns + 1):
        for conversation in range(conversations):
            history = [1] * 100 + [2 + conversation] * (80 * turn)
            input_ids = history + [0] * 10 * rewritten
            samples.append(sample_of(len(samples), input_ids, len(history) - 40, conversation / conversations))
    return samples


def store_chunk(folder, samples, forward, absent=(), weight=1):
    """Capture the samples as one chunk. Returns the store, a draft's inputs, and the chunk's tokens and states."""
    store = Store(folder)
    tokens, states = tokens_artifact(store, TOKENS, "ab"), states_artifact(store, STATES, "ab")
    with Writer(tokens) as writer:
        writer.commit(**write_samples(writer, samples))
    list(capture([(tokens, states)], STATES, lambda: SynchronousEngine("test", forward, None), Progress()))
    chunk = PinnedChunk(key="000000", digest="ab", rows=len(samples), absent=sorted(absent), weight=weight)
    inputs = DraftSpec(tokens=TOKENS, states=STATES, chunks=[chunk], settings=DraftSettings(), validation_share=0.1)
    return store, inputs, tokens, states


def assert_stored(states, samples):
    shard = Shard(states)
    assert shard.ids() == [sample.id for sample in samples]
    batch = EncodedBatch(codec_of(STATES), [(shard, entry) for entry in shard.index()], CPU).decode(torch.float32)
    assert np.array_equal(batch.input_ids, np.concatenate([sample.input_ids for sample in samples]))
    assert np.array_equal(batch.loss_mask, np.concatenate([sample.loss_mask for sample in samples]))
    assert torch.equal(batch.states, torch.cat([states_of(sample.input_ids) for sample in samples]))


def answers_in(input_ids, loss_mask):
    """Return each answer as its start and all tokens up to its end, which is all that its loss depends on."""
    return [(start, tuple(input_ids[:end])) for start, end in answer_bounds(loss_mask).reshape(-1, 2)]


def trained_answers(dataset):
    answers = []
    epoch = dataset.epoch(0, 0)
    for sample, batch in zip(epoch, dataset.read(epoch[:, None], CPU, torch.float32), strict=True):
        assert torch.equal(batch.states, states_of(batch.input_ids))
        assert batch.loss_mask.sum() == dataset.answer_lengths[sample]
        answers += answers_in(batch.input_ids, batch.loss_mask)
    return answers


def prefixes_of(samples):
    return {tuple(sample.input_ids[:end]) for sample in samples for end in range(1, len(sample.input_ids) + 1)}


@pytest.mark.parametrize("seed", range(8))
def test_random_samples_are_stored_trained_and_erased_as_if_nothing_were_shared(tmp_path, seed):
    random = np.random.default_rng(seed)
    samples, forward = random_samples(random), Forward()
    removed = set(random.choice(len(samples), 12, replace=False).tolist())
    store, inputs, tokens, states = store_chunk(tmp_path, samples, forward, removed, weight=2)
    assert_stored(states, samples)
    sequences = {tuple(sample.input_ids) for sample in samples}
    longest = [ids for ids in sequences if not any(other[: len(ids)] == ids for other in sequences - {ids})]
    assert sorted(forward.computed) == sorted(longest)
    stored = states.manifest().facts["distinct_tokens"]
    assert stored == tokens.manifest().facts["distinct_tokens"]
    assert 0 <= stored - len(prefixes_of(samples)) < MIN_SHARED_TOKENS * len(longest)

    dataset = DraftDataset(store, inputs)
    plain = [samples[number] for number in Split(store, inputs, [Shard(states).index()]).training]
    answers = trained_answers(dataset)
    assert len(dataset.training) < len(plain)
    assert Counter(answers) == Counter(2 * [one for s in plain for one in answers_in(s.input_ids, s.loss_mask)])
    with Writer(draft := Artifact(store, "draft")) as writer:
        dataset.write_seen_rows(writer)
        writer.commit()
    assert rows_seen_by(draft) == {"ab": sum(1 << sample.row for sample in plain)}
    assert sorted(origin["row"] for origin in dataset.origins(dataset.training)) == [sample.row for sample in plain]
    provider = InProcessProvider(SynchronousEngine("test", forward, None))
    assert trained_answers(DraftDataset(store, inputs, OnlineLoader(store, inputs, provider, 1e9))) == answers

    replace_without(tokens, removed, rewrite_tokens)
    replace_without(states, removed, rewrite_states)
    kept = [sample for sample in samples if sample.row not in removed]
    assert_stored(states, kept)
    shard, needed = Shard(states), prefixes_of(kept)
    parts = sorted(Path(store.url(shard.folder)).glob("part-*"))
    pieces = []
    for tensors in map(safetensors.torch.load_file, parts):
        pieces += [tuple(tensors[f"{number}.input_ids"].tolist()) for number in range(len(tensors) // 2)]
    paths = {-1: ()}
    for number, (parent, piece) in enumerate(zip(shard.segments["parent"], pieces, strict=True)):
        paths[number] = paths[parent] + piece
        assert paths[number] in needed
    compacted = DraftDataset(store, inputs)
    assert compacted.training_hash() == dataset.training_hash()
    assert trained_answers(compacted) == answers


def test_a_chunk_has_format_2_only_if_it_shares_a_prefix(tmp_path):
    alike = [sample_of(row, [1] * (MIN_SHARED_TOKENS - 1) + [2 + row] * 9, 60) for row in range(3)]
    for samples, version in (alike, 1), (requests(2, 2), 2):
        *_, tokens, states = store_chunk(tmp_path / str(version), samples, Forward())
        assert (tokens.manifest().format, states.manifest().format) == (1, version)
        replace_without(states, {0}, rewrite_states)
        assert states.manifest().format == version
        assert_stored(states, samples[1:])


@pytest.mark.parametrize("rewritten", [False, True])
def test_an_epoch_reads_shared_history_once(tmp_path, monkeypatch, rewritten):
    store, inputs, _, states = store_chunk(tmp_path, requests(20, 6, rewritten), Forward())
    dataset, read, read_into = DraftDataset(store, inputs), [], store.read_into
    monkeypatch.setattr(store, "read_into", lambda *call: read.extend(map(len, call[2])) or read_into(*call))
    assert len(trained_answers(dataset)) == 18 * 6
    tokens_of_conversation = 6 * 80 + 6 * 10 * rewritten
    assert states.manifest().facts["distinct_tokens"] == 100 + 20 * tokens_of_conversation
    assert sum(read) == (100 + 18 * tokens_of_conversation) * (codec_of(STATES).bytes_per_token + 4)


def test_a_batch_counts_a_shared_prefix_once_and_its_repeats_are_bounded(tmp_path):
    samples = [sample_of(row, [1] * 300 + [2 + row] * 10, 305) for row in range(20)]
    *_, states = store_chunk(tmp_path, samples, Forward(room=MAX_REPETITION * Forward.batch_tokens))
    assert np.bincount(Shard(states).segments["part"]).tolist() == [1 + 5, 5, 5, 5]
    assert_stored(states, samples)


def test_requests_that_fit_are_kept_when_a_longer_one_runs_out_of_memory(tmp_path):
    samples = requests(12, 4) + [sample_of(48 + row, [1] * 100 + [2] * (400 + 80 * row), 450) for row in range(2)]
    *_, states = store_chunk(tmp_path, samples, Forward(room=450))
    assert sorted(drop["row"] for drop in states.manifest().facts["drops"]) == [48, 49]
    assert_stored(states, samples[:48])


def test_a_flipped_bit_in_a_shared_segment_is_found(tmp_path):
    store, inputs, _, states = store_chunk(tmp_path, requests(4, 2), Forward())
    dataset, shard = DraftDataset(store, inputs), Shard(states)
    part = Path(store.url(shard.folder), "part-00000.safetensors")
    flip(part, at=(shard.segments["offset"][0] + 500) / part.stat().st_size)
    with (
        closing(dataset.read([dataset.training[-1:]], CPU, torch.float32)) as batches,
        pytest.raises(UserError, match="does not match its checksum"),
    ):
        next(batches)
    assert not states.committed()


def test_a_merged_sample_has_the_loss_of_its_requests():
    draft, _ = make_draft()
    merged = make_batch(["00111100011111011"])
    losses = []
    for start, end in answer_bounds(merged.loss_mask).reshape(-1, 2):
        request = Batch(np.array([end]), merged.input_ids[:end], np.arange(end) >= start, merged.states[:end])
        losses.append(draft.loss(request, 0))
    torch.testing.assert_close(draft.loss(merged, 0), sum(losses))


def test_an_interleaved_log_is_stored_once_and_its_last_request_can_be_erased(project):
    rows = request_log(conversations=4, turns=4)
    project.data(rows)
    recipe = project.recipe(states={"engine": "torch", "codec": "int8"}, dataset={"max_lost": 1})
    pipeline = captured(project)
    states = live_states(pipeline)
    model = AutoModelForCausalLM.from_pretrained(project.target)
    for input_ids, _, stored in states.values():
        exact = one_at_a_time(model, [input_ids.long().numpy()])[:, [*pipeline.states.layers, -1]]
        assert ((stored - exact).norm(dim=-1) / exact.norm(dim=-1)).mean() < ERROR_BOUNDS["int8"]

    def stored_tokens():
        parts = map(safetensors.torch.load_file, project.store.rglob("part-*"))
        return sum(len(tensor) for part in parts for name, tensor in part.items() if name.endswith("input_ids"))

    assert stored_tokens() == sum(len(states[f"<{n}-3>"][0]) for n in range(4))
    samples = [*Samples(recipe), *Samples(recipe, "validation")]
    assert sum(sample.loss_mask.sum() for sample in samples) == sum(mask.sum() for _, mask, _ in states.values())
    assert trained(pipeline)[1]["samples"] == 3
    export_states(pipeline, "modelopt", project.folder / "out", Progress())
    exported = [torch.load(file, weights_only=True) for file in (project.folder / "out").iterdir()]
    masks = {name: mask.tolist() for name, (_, mask, _) in states.items()}
    assert {sample["conversation_id"]: sample["loss_mask"].tolist() for sample in exported} == masks

    gone = {"<0-3>", "<1-1>"}
    project.data([row for row in rows if row["id"] not in gone])
    captured(project)
    collect()
    assert not any(text in text_of(project) for text in (*gone, "Answer 0-3"))
    assert stored_tokens() == sum(len(states[name][0]) for name in ("<0-2>", "<1-3>", "<2-3>", "<3-3>"))
    kept = {name: sample for name, sample in states.items() if name not in gone}
    torch.testing.assert_close(live_states(project.pipeline()), kept, rtol=0, atol=0)
    assert verify(project.pipeline(), Progress())[0] == {}


def test_the_decoder_in_the_docs_reads_shared_prefixes(project):
    project.data(request_log(conversations=2, turns=3))
    project.recipe(states={"engine": "torch"})
    pipeline, namespace = project.capture(), {}
    for block in (ROOT / "docs/storage.md").read_text().split("```python")[1:]:
        exec(block.split("```")[0], namespace)
    folder = pipeline.store.url(Shard(pipeline.artifact("states", pipeline.inputs().chunks[0].digest)).folder)
    for number, (_, _, states) in enumerate(live_states(pipeline).values()):
        theirs = torch.from_numpy(namespace["decode_sample"](folder, number)).float()
        torch.testing.assert_close(theirs, states, rtol=1e-4, atol=1e-4)
