"""How long the sensor's tick takes with many chunks, on SQLite and a local store.

    python -m benchmarks.planner [--chunks 10000]

The chunks are manifests and materializations with no data behind them, since a tick reads none.
The baseline learns the same by fetching every materialization and reading every manifest.
"""

import argparse
import json
import os
import posixpath
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dagster as dg
from dagster._core.events import StepMaterializationData
from dagster._core.storage.event_log.schema import SqlEventLogStorageTable

from hs_assets.conversations import catalog
from hs_assets.conversations.conversation import DropStats
from hs_assets.defs import keys, metadata, queries
from hs_assets.defs.local.instance import local_instance
from hs_assets.defs.recipes import definitions_for
from hs_assets.defs.resources import STORE, build_resources
from hs_assets.pipeline.pipeline import Pipeline, data_stage_names
from hs_assets.recipe import load_recipe
from hs_assets.store.artifacts import Manifest
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.paths import MANIFEST
from hs_assets.target import pin

EMPTY = Manifest(writer="none", files={}, seconds=1, facts={"rows": 2048, "samples": 2048, "tokens": 2_000_000})


def make_project(folder: Path, count: int, instance: dg.DagsterInstance) -> Pipeline:
    """A recipe whose target is pinned and whose dataset has been read."""
    (folder / "data.jsonl").touch()
    (folder / "large.yaml").write_text("{target: {model: some/model}, datasets: {main: {path: data.jsonl}}}")
    pipeline = Pipeline(load_recipe(folder / "large.yaml"))
    (source,), store = pipeline.sources, pipeline.store
    pinned = pin.Pin(commit="0" * 40, tokenizer="t", weights="w", num_layers=32, hidden_size=4096, positions=8192)
    store.publish(pin._locate(pipeline.recipe)[1], pinned)
    chunks = [catalog.Chunk(key=f"{n:06d}", digest=fingerprint(n), rows=2048, absent=[]) for n in range(count)]
    snapshot = catalog.Snapshot(signature=source.signature(), account=DropStats(), chunks=chunks)
    store.replace(catalog.snapshot_path(source), snapshot)
    instance.add_dynamic_partitions(keys.chunk_partitions(source), [chunk.key for chunk in chunks])
    tags = {queries.DATA_VERSION: metadata.snapshot_fingerprint(snapshot)}
    record(instance, [dg.AssetMaterialization(keys.asset_key("source", pipeline.recipe, source), tags=tags)])
    return pipeline


def finish(pipeline: Pipeline, stage: str, chunks: list[catalog.Chunk], instance: dg.DagsterInstance) -> None:
    asset, events = keys.asset_key(stage, pipeline.recipe, *pipeline.sources), []
    for chunk in chunks:
        artifact = pipeline.artifact(stage, chunk.digest)
        (folder := Path(pipeline.store.url(artifact.path))).mkdir(parents=True)
        (folder / MANIFEST).write_text(EMPTY.model_dump_json())
        tags = {queries.DATA_VERSION: metadata.data_version(posixpath.dirname(artifact.path))}
        shown = metadata.of_artifact(artifact, EMPTY)
        events.append(dg.AssetMaterialization(asset, metadata=shown, partition=chunk.key, tags=tags))
    record(instance, events)


def record(instance: dg.DagsterInstance, materializations: list[dg.AssetMaterialization]) -> None:
    """Dagster's own rows, but in one transaction: reported one by one, they would take many minutes."""
    storage: Any = instance.event_log_storage
    kind = dg.DagsterEventType.ASSET_MATERIALIZATION.value
    events = (dg.DagsterEvent(kind, "job", event_specific_data=StepMaterializationData(m)) for m in materializations)
    entries = [dg.EventLogEntry(None, "DEBUG", "", "", time.time(), dagster_event=event) for event in events]
    with storage.index_transaction() as connection:
        insert = SqlEventLogStorageTable.insert()
        ids = [connection.execute(insert, storage._event_to_row(entry)).inserted_primary_key[0] for entry in entries]
        storage._store_asset_event_tags(connection, entries, ids)


def baseline(pipeline: Pipeline, instance: dg.DagsterInstance) -> None:
    for stage in data_stage_names(pipeline.recipe):
        asset, cursor, more = keys.asset_key(stage, pipeline.recipe, *pipeline.sources), None, True
        while more:
            _, cursor, more = instance.fetch_materializations(asset, limit=1000, cursor=cursor)
        for chunk in pipeline.chunks(*pipeline.sources):
            pipeline.artifact(stage, chunk.digest).committed()


def timed(call: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = call()
    return result, {"seconds": round(time.perf_counter() - wall, 2), "cpu_seconds": round(time.process_time() - cpu, 2)}


def ticks(folder: Path, instance: dg.DagsterInstance) -> dict[str, Any]:
    """The first tick after the definitions load, and the next."""
    repository, figures = definitions_for(folder).get_repository_def(), {}
    sensor = repository.get_sensor_def("reconcile")
    for name in ("first", "next"):
        context = dg.build_sensor_context(
            instance, repository_def=repository, resources={STORE: build_resources()[STORE]}
        )
        result, took = timed(lambda context=context: sensor.evaluate_tick(context))
        assert result.run_requests, result.skip_message
        figures[name] = took | {"requests": len(result.run_requests)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=10_000)
    count = parser.parse_args().chunks
    with TemporaryDirectory() as name:
        os.environ |= {"HS_ASSETS_HOME": f"{name}/home", "HS_ASSETS_STORE": ""}
        with local_instance() as instance:
            pipeline = make_project(Path(name), count, instance)
            chunks, figures = pipeline.chunks(*pipeline.sources), {"chunks": count}
            for stage, done in (("conversations", chunks), ("tokens", chunks), ("states", chunks[::2])):
                finish(pipeline, stage, done, instance)
            figures["half of the states missing"] = ticks(Path(name), instance)
            finish(pipeline, "states", chunks[1::2], instance)
            figures["all states done"] = ticks(Path(name), instance)
            figures["baseline"] = timed(lambda: baseline(pipeline, instance))[1]
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
