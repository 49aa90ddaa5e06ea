"""Stored states in another trainer's format."""

import io
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from hs_assets.conversations.ingest import Chunk
from hs_assets.errors import UserError
from hs_assets.progress import Progress
from hs_assets.states.shards import EncodedBatch, Shard, codec_of
from hs_assets.states.spec import StateSpec, states_artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store


def export_modelopt(store: Store, spec: StateSpec, chunks: Sequence[Chunk], out: Path, progress: Progress) -> int:
    """Write one `.pt` for each sample, and return how many there are. Files already there are kept.

    A file is named after what it holds, never after the user's id, which may repeat or be a path.
    """
    wanted: dict[str, tuple[Shard, np.void, str]] = {}
    for chunk in chunks:
        shard, absent = Shard(states_artifact(store, spec, chunk.digest)), set(chunk.absent)
        prefix = f"{chunk.key}-{fingerprint(spec.fingerprint, chunk.digest)[:12]}"
        for number, (entry, name) in enumerate(zip(shard.index(), shard.ids(), strict=True)):
            if entry["row"] not in absent:
                wanted[f"{prefix}-{number:06d}.pt"] = shard, entry, name
    try:
        out.mkdir(parents=True, exist_ok=True)
        present = {file.name for file in out.glob("*.pt")}
        if foreign := sorted(present - wanted.keys()):
            raise UserError(
                f"{out} holds {len(foreign)} .pt files that are not part of this export, such as {foreign[0]}. "
                "ModelOpt would train on them too. Choose an empty folder."
            )
        progress.start("export", len(wanted), "samples", len(present))
        for file, (shard, entry, name) in wanted.items():
            if file not in present:
                _save(_modelopt_sample(spec, shard, entry, name), out / file)
                progress.advance(1)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Mend that and run again to resume.") from None
    return len(wanted)


def _modelopt_sample(spec: StateSpec, shard: Shard, entry: np.void, name: str) -> dict[str, object]:
    batch = EncodedBatch(codec_of(spec), [(shard, entry)], torch.device("cpu")).decode(torch.bfloat16)
    # ModelOpt takes its layers from transformers, which reports the top one after the final norm.
    slots = [-1 if layer == spec.num_layers - 1 else slot for slot, layer in enumerate(spec.layers)]
    return {
        "input_ids": torch.tensor(batch.input_ids, dtype=torch.long),
        "hidden_states": batch.states[:, -1].clone(),
        "aux_hidden_states": batch.states[:, slots].flatten(1),
        "loss_mask": torch.tensor(batch.loss_mask, dtype=torch.long),
        "conversation_id": name,
    }


def _save(sample: dict[str, object], file: Path) -> None:
    staged, data = file.with_name(f".{uuid.uuid4().hex}.tmp"), io.BytesIO()
    torch.save(sample, data)  # given a file, it would turn a full disk into an internal error
    try:
        with staged.open("xb") as stream:
            stream.write(data.getbuffer())
            stream.flush()
            os.fsync(stream.fileno())
        staged.replace(file)
    finally:
        staged.unlink(missing_ok=True)
