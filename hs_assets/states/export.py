"""Exports stored states in another trainer's format, one file for each sample. docs/export.md describes the formats."""

import io
import json
import shutil
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from hs_assets.conversations.catalog import Chunk
from hs_assets.states.layers import layer_columns
from hs_assets.states.shards import Batch, EncodedBatch, Shard, codec_of
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.specs import StateSpec, states_artifact
from hs_assets.store.store import Store
from hs_assets.target.pin import Target
from hs_assets.target.reference import Reference
from hs_assets.tokens.chunks import StoredSample, read_samples
from hs_assets.utils.atomic import atomic_file
from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.progress import Progress


class ExportFormat(ABC):
    """One trainer's files. A file is named after its content, never the user's id, which may repeat or be a path."""

    patterns: tuple[str, ...]  # the files that the trainer would read

    def __init__(self, spec: StateSpec, target: Target) -> None:
        self.spec = spec

    @abstractmethod
    def name(self, label: str, number: int) -> str:
        """Return a sample's file name. `label` stands for its content, and `number` is its place in the export."""

    @abstractmethod
    def encode(self, batch: Batch, given_id: str) -> bytes:
        """Return the content of one sample's file."""

    def begin(self, out: Path, identity: str) -> None:  # noqa: B027 (optional)
        """Prepare the folder for the first sample. `identity` changes if any sample of the export does."""

    def finish(self, out: Path, samples: Iterator[StoredSample]) -> None:  # noqa: B027 (optional)
        """Write whatever else the trainer needs, after the last sample."""


class ModelOpt(ExportFormat):
    patterns = ("**/*.pt",)

    def name(self, label: str, number: int) -> str:
        return f"{label}.pt"

    def encode(self, batch: Batch, given_id: str) -> bytes:
        # ModelOpt takes its layers from transformers, which reports the top one after the final norm.
        slots = [-1 if layer == self.spec.num_layers - 1 else slot for slot, layer in enumerate(self.spec.layers)]
        states = {"hidden_states": batch.states[:, -1].clone(), "aux_hidden_states": batch.states[:, slots].flatten(1)}
        return _torch_bytes(_tokens(batch) | states | {"conversation_id": given_id})


class SpecForge(ExportFormat):
    patterns = ("**/*.ckpt", "**/*.ckpt.gz")

    def name(self, label: str, number: int) -> str:
        return f"{label}.ckpt"

    def encode(self, batch: Batch, given_id: str) -> bytes:
        layers = batch.states[None, :, :-1].flatten(2).clone()
        last = batch.states[None, :, -1].clone()
        # EAGLE3's names, then DFlash's and DSpark's. A tensor with two names is stored once.
        eagle3 = {"aux_hidden_state": layers, "hidden_state": last}
        return _torch_bytes(_tokens(batch) | eagle3 | {"hidden_states": layers, "target_last_hidden_states": last})


class Speculators(ExportFormat):
    patterns = ("hidden_states/*.safetensors",)
    SCHEMA = pa.schema({"input_ids": pa.list_(pa.int64()), "loss_mask": pa.list_(pa.bool_()), "seq_len": pa.int64()})

    def __init__(self, spec: StateSpec, target: Target) -> None:
        super().__init__(spec, target)
        try:
            affine = Reference(target, 0).affine
        except Exception as error:  # any model's code may fail in any way on a CPU
            raise UserError(
                f"speculators needs the final norm of {target.model} undone, and transformers cannot run it here: "
                f"{first_line(error)} Choose another format."
            ) from None
        if not affine:
            raise UserError(
                f"speculators applies the final norm itself, and that of {target.model} cannot be undone. "
                "Choose another format."
            )
        self._gain, self._bias = affine

    def name(self, label: str, number: int) -> str:
        return f"hidden_states/hs_{number}.safetensors"

    def encode(self, batch: Batch, given_id: str) -> bytes:
        states = batch.states.clone()
        states[:, -1] = before_norm(states[:, -1].float() - self._bias, self._gain)
        return safetensors.torch.save({"token_ids": _tokens(batch)["input_ids"], "hidden_states": states})

    def begin(self, out: Path, identity: str) -> None:
        """Write a note that says which export the folder holds, since its files are only numbered."""
        note = out / "hs-assets.json"
        layers = [layer + 1 for layer in self.spec.layers]
        text = json.dumps({"format": 1, "export": identity, "target_layer_ids": layers}).encode()
        if note.is_file() and note.read_bytes() == text:
            return
        if any(not file.name.startswith(".") for file in out.iterdir()):
            raise UserError(f"{out} holds files that are not part of this export. Choose an empty folder.")
        with _atomic_file(note) as stream:
            stream.write(text)

    def finish(self, out: Path, samples: Iterator[StoredSample]) -> None:
        """Write the tokens as a `datasets` folder, and how often each token is trained on."""
        with TemporaryDirectory(prefix=".", dir=out) as scratch:
            table = Path(scratch, "tokens.arrow")
            frequencies = self._write_tokens(table, samples)
            with _atomic_file(out / "token_freq.pt") as stream:
                stream.write(_torch_bytes(dict(frequencies)))
            _save_as_dataset(table, Path(scratch, "dataset"), out)

    def _write_tokens(self, table: Path, samples: Iterator[StoredSample]) -> Counter[int]:
        """Write the samples' tokens as an Arrow stream, and return how often each token id is trained on."""
        frequencies: Counter[int] = Counter()
        with table.open("wb") as file, pa.ipc.new_stream(file, self.SCHEMA) as stream:
            while group := list(islice(samples, 256)):
                ids = [sample.input_ids.astype(np.int64) for sample in group]
                masks = [sample.loss_mask != 0 for sample in group]
                stream.write_batch(pa.record_batch([ids, masks, list(map(len, ids))], self.SCHEMA))
                frequencies.update(np.concatenate(ids)[np.concatenate(masks)].tolist())
        return frequencies


def _save_as_dataset(table: Path, staging: Path, out: Path) -> None:
    """Save an Arrow stream with `save_to_disk`, and copy the files to `out` so that each appears whole."""
    import datasets  # which is slow to import

    datasets.disable_progress_bars()
    datasets.Dataset.from_file(str(table)).with_format("torch").save_to_disk(staging, num_shards=1)
    for file in sorted(staging.iterdir(), key=lambda file: file.suffix == ".json"):  # the data before what lists it
        with file.open("rb") as source, _atomic_file(out / file.name) as copy:
            shutil.copyfileobj(source, copy)


FORMATS: dict[str, type[ExportFormat]] = {"modelopt": ModelOpt, "specforge": SpecForge, "speculators": Speculators}


def export(
    format: str,
    store: Store,
    spec: StateSpec,
    target: Target,
    chunks: Sequence[Chunk],
    out: Path,
    progress: Progress,
    layers: list[int] | None = None,
) -> int:
    """Write the chunks' samples to `out`, and return their number. It keeps files that exist, so it can resume.

    `layers` are those to write, if the states of `spec` hold more.
    """
    writer = FORMATS[format](spec if layers is None else spec.model_copy(update={"layers": layers}), target)
    columns = layer_columns(spec.layers, writer.spec.layers)
    wanted = _files_to_write(writer, store, spec, chunks)
    try:
        out.mkdir(parents=True, exist_ok=True)
        present = {file.relative_to(out).as_posix() for pattern in writer.patterns for file in out.glob(pattern)}
        if foreign := sorted(present - wanted.keys()):
            raise UserError(
                f"{out} holds {len(foreign)} files that are not part of this export, such as {foreign[0]}. "
                f"{format} would train on them too. Choose an empty folder."
            )
        writer.begin(out, fingerprint(writer.spec.fingerprint, [[chunk.digest, chunk.absent] for chunk in chunks]))
        progress.start("export", len(wanted), "samples", len(present))
        for name, (shard, entry, given_id) in wanted.items():
            if name not in present:
                encoded = EncodedBatch(codec_of(spec), [(shard, entry)], torch.device("cpu"), columns)
                with _atomic_file(out / name) as stream:
                    stream.write(writer.encode(encoded.decode(torch.bfloat16), given_id))
                progress.advance(1)
        writer.finish(out, _samples(store, spec, chunks))
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Fix that and run again to resume.") from None
    return len(wanted)


def _files_to_write(
    writer: ExportFormat, store: Store, spec: StateSpec, chunks: Sequence[Chunk]
) -> dict[str, tuple[Shard, np.void, str]]:
    """Return each sample's shard, index entry and conversation id, by the name of its file."""
    files: dict[str, tuple[Shard, np.void, str]] = {}
    for chunk in chunks:
        shard = Shard(states_artifact(store, spec, chunk.digest))
        absent = set(chunk.absent)
        prefix = f"{chunk.key}-{fingerprint(writer.spec.fingerprint, chunk.digest)[:12]}"
        for number, (entry, given_id) in enumerate(zip(shard.index(), shard.ids(), strict=True)):
            if entry["row"] not in absent:
                files[writer.name(f"{prefix}-{number:06d}", len(files))] = shard, entry, given_id
    return files


def before_norm(last: Tensor, gain: Tensor) -> Tensor:
    """Return a state that RMS norm with this gain turns into `last`. It is the true one but for its lost size."""
    state = last / gain
    # Dividing by a small gain magnifies the codec's error, which the norm would then spread over every channel.
    # Those channels hardly count in the result, so they get whatever size gives the whole state an RMS of 1.
    weak = gain.abs() < 0.05 * gain.abs().median()
    spare = (len(gain) - state[:, ~weak].square().sum(1, keepdim=True)).clamp(min=0)
    state[:, weak] = torch.nn.functional.normalize(state[:, weak], dim=1) * spare.sqrt()
    return state


def _samples(store: Store, spec: StateSpec, chunks: Sequence[Chunk]) -> Iterator[StoredSample]:
    """Yield the export's samples in its order, without reading states."""
    for chunk in chunks:
        rows = set(Shard(states_artifact(store, spec, chunk.digest)).index()["row"].tolist()) - set(chunk.absent)
        tokens = Artifact(store, paths.chunk("tokens", spec.tokens, chunk.digest))
        yield from (sample for sample in read_samples(tokens) if sample.row in rows)


def _tokens(batch: Batch) -> dict[str, Any]:
    return {name: torch.tensor(getattr(batch, name), dtype=torch.long) for name in ("input_ids", "loss_mask")}


def _torch_bytes(value: Any) -> bytes:
    data = io.BytesIO()
    torch.save(value, data)  # given a file, it would turn a full disk into an internal error
    return data.getvalue()


def _atomic_file(file: Path) -> AbstractContextManager[IO[bytes]]:
    """Open a file for an atomic write, under a temporary name that no other writer uses."""
    file.parent.mkdir(exist_ok=True)
    return atomic_file(file, f".{uuid.uuid4().hex}.tmp")
