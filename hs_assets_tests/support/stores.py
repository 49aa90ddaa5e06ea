"""Looking into a store on a disk, and harming it."""

import json
from itertools import count

import pyarrow.parquet as pq
import torch

from hs_assets.states.shards import EncodedBatch, Shard, codec_of
from hs_assets.store.store import Store
from hs_assets.tools.gc import collect_garbage
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.utils.progress import Progress


def flip(file, at=0.5):
    data = bytearray(file.read_bytes())
    data[int(len(data) * at)] ^= 1
    file.write_bytes(data)


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def writers(project):
    """Return each artifact's writer id, which changes if the artifact is computed again."""
    manifests = project.store.rglob("manifest.json")
    return {m.parent.relative_to(project.store).as_posix(): json.loads(m.read_text())["writer"] for m in manifests}


def text_of(project):
    """All that can be read in the store."""
    texts = [file.read_text() for file in project.store.rglob("*") if file.suffix in (".json", ".md", ".html")]
    return "".join([*texts, *(str(pq.read_table(file).to_pylist()) for file in project.store.rglob("*.parquet"))])


def live_states(pipeline):
    """The tokens, the mask and the states of each row that the recipe trains on, by id."""
    rows = {}
    for chunk in (chunk for source in pipeline.sources for chunk in pipeline.chunks(source)):
        shard = Shard(pipeline.artifact("states", chunk.digest))
        for entry, name in zip(shard.index(), shard.ids(), strict=True):
            if entry["row"] not in chunk.absent:
                one = EncodedBatch(codec_of(pipeline.states), [(shard, entry)], torch.device("cpu"))
                batch = one.decode(torch.float32)
                assert name not in rows
                rows[name] = torch.tensor(batch.input_ids), torch.tensor(batch.loss_mask), batch.states
    return rows


def captured(project, name="demo"):
    """As `run --until states` leaves the store, without Dagster."""
    record_gc_root(pipeline := project.capture(name))
    return pipeline


def collect(*forget):
    return collect_garbage(Store(), forget, Progress())


def collect_until_killed(deletions, monkeypatch):
    """Run gc, and stop it once it has deleted so many files. Return whether it was stopped."""
    delete_files, deleted = Store.delete_files, count(1)

    def delete_until_killed(store, files):
        for file in files:
            delete_files(store, [file])
            if not file.startswith("leases/") and next(deleted) == deletions:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Store, "delete_files", delete_until_killed)
        try:
            collect()
        except KeyboardInterrupt:
            return True
    return False
