"""Takes a saved checkpoint of one family through stored states, the teacher's distribution and a training step."""

import numpy as np
import torch

from hs_assets.drafts.checkpoint_io import new_draft
from hs_assets.engines.table import load_capture_engine
from hs_assets.recipe.draft import DraftSettings
from hs_assets.recipe.states import StateSettings
from hs_assets.states.capture import capture
from hs_assets.states.shards import EncodedBatch, Shard, codec_of
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.specs import StateSpec
from hs_assets.target.weights import read_parts
from hs_assets.tokens.chunks import StoredSample, write_samples
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.families import FAMILIES, make_family, pinned
from hs_assets_tests.support.torch_engine import samples


def assert_family_works(family, tmp_path, store):
    """Assert that the captured states and the teacher's distribution equal transformers', and that a draft learns."""
    model = make_family(family)
    model.save_pretrained(tmp_path / "model", max_shard_size="300KB")
    target = pinned(tmp_path / "model", store)
    spec = StateSpec(
        tokens="", weights="", dtype="float32", num_layers=4, hidden_size=64, layers=[0, 1, 2], codec="bf16"
    )
    batch = samples(30, 2, 17, 44)
    batch.append(np.r_[batch[0][:20], batch[2]])  # starts as another does
    with torch.no_grad():
        outputs = [model(input_ids=torch.tensor(ids)[None], output_hidden_states=True) for ids in batch]
    states = torch.cat([torch.stack(output.hidden_states[1:], 2)[0] for output in outputs])
    teacher = torch.cat([output.logits[0] for output in outputs]).log_softmax(-1)

    engine, parts = load_capture_engine(target, spec, StateSettings(engine="torch"), 64), read_parts(target)
    assert engine.forward.packs == FAMILIES[family][1]
    exact = engine.forward(batch)
    torch.testing.assert_close(exact, states, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(parts.head(exact[:, -1]).log_softmax(-1), teacher, rtol=0, atol=1e-3)
    assert torch.equal(parts.embedding, model.get_input_embeddings().weight)

    tokens, out = Artifact(store, "tokens/a"), Artifact(store, "states/a")
    with Writer(tokens) as writer:
        rows = (StoredSample(n, str(n), 0.5, ids, np.ones_like(ids)) for n, ids in enumerate(batch))
        writer.commit(**write_samples(writer, rows))
    list(capture([(tokens, out)], spec, lambda: engine, Progress()))
    shard = Shard(out)
    stored = EncodedBatch(codec_of(spec), [(shard, entry) for entry in shard.index()], torch.device("cpu"))
    stored = stored.decode(torch.float32)
    rebuilt = parts.head(stored.states[:, -1]).log_softmax(-1)
    assert (teacher.exp() * (teacher - rebuilt)).sum(-1).max() < 1e-4

    draft = new_draft(parts, DraftSettings(), spec.layers, torch.arange(0, 512, 2))
    draft.calibrate(stored, warm=False)
    optimizer, before = torch.optim.SGD(draft.parameters(), 0.01), draft.loss(stored, 0) / len(stored.input_ids)
    before.backward()
    optimizer.step()
    assert draft.loss(stored, 0) / len(stored.input_ids) < before
