"""Assets generated from recipes, with no network and no look at the data."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import wraps
from typing import Any

import dagster as dg

from hs_assets.conversations.catalog import digest_of
from hs_assets.conversations.ingest import ingest
from hs_assets.conversations.source import Source
from hs_assets.defs import keys, metadata, queries
from hs_assets.defs.k8s import config, executor
from hs_assets.defs.local import report_server
from hs_assets.defs.logs import LoggedProgress, discreet
from hs_assets.defs.planner import chunks_per_run
from hs_assets.pipeline.drafts import Drafts
from hs_assets.pipeline.pipeline import Pipeline, data_stage_names, sources_of
from hs_assets.pipeline.results import outcome
from hs_assets.recipe import Recipe
from hs_assets.release import gate
from hs_assets.release.documents import escape_markdown
from hs_assets.stages.worker import Worker
from hs_assets.store.leases import lease
from hs_assets.store.store import Store
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.utils.errors import CheckFailed, UserError
from hs_assets.utils.secrets import redact

Context = dg.AssetExecutionContext
Sharers = list[tuple[Recipe, Source]]  # the recipes that share an asset, each with its own label for the dataset

DESCRIPTIONS = {
    "source": "Reads the dataset's files and seals new rows into chunks.",
    "conversations": "Rows in one form, whatever shape the files had.",
    "answers": "The conversations with every answer written by the target.",
    "tokens": "Token ids from the target's chat template, with a mask over what it would generate.",
    "states": "The target's hidden states for every token.",
    "draft": "A trained draft, in a folder that vLLM and SGLang load.",
    "evaluation": "The draft's acceptance: predicted, and measured in vLLM where that is installed.",
    "release": "The gate's decision on a version, with its report and its model card.",
}
CHECKS = {
    "evaluation": {"served_check": "vLLM accepts the tokens that the trainer predicts."},
    "release": {"gate": "The draft is worth serving, and shown to be no worse than the best release on each dataset."},
}
CAPTURE_CHECK = "The states give the log-probabilities that the engine gave, and the first layer is transformers'."
KINDS = {"source": "python", "conversations": "parquet", "tokens": "huggingface"}


def build_assets(recipes: Iterable[Recipe]) -> list[dg.AssetsDefinition]:
    """Recipes that agree on a stage get one asset for it, whose pod the first of them decides."""
    pairs = [(recipe, source) for recipe in recipes for source in sources_of(recipe)]
    assets: dict[dg.AssetKey, dg.AssetsDefinition] = {}
    sharers: dict[dg.AssetKey, Sharers] = defaultdict(list)
    for recipe, source in pairs:
        for stage in ("source", *data_stage_names(recipe)):
            sharers[keys.asset_key(stage, recipe, source)].append((recipe, source))

    def add(key: dg.AssetKey, build: Callable[..., dg.AssetsDefinition], *arguments: Any) -> None:
        if key not in assets:
            assets[key] = build(*arguments)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)  # backfill policies
        for recipe, source in pairs:
            add(key := keys.asset_key("source", recipe, source), _source, sharers[key])
            # Recipes that set different limits on one dataset each have a source, and fill the same chunks.
            deps = {keys.asset_key("source", *pair) for pair in pairs if pair[1].id == source.id}
            for stage in data_stage_names(recipe):
                add(key := keys.asset_key(stage, recipe, source), _chunked, stage, sharers[key], sorted(deps))
                deps = {key}
        for recipe, _ in pairs:
            states = [keys.asset_key(data_stage_names(recipe)[-1], recipe, source) for source in sources_of(recipe)]
            fan_in = [dg.AssetDep(key, partition_mapping=dg.AllPartitionMapping()) for key in states]
            add(draft := keys.asset_key("draft", recipe), _versioned, "draft", recipe, fan_in)
            add(evaluation := keys.asset_key("evaluation", recipe), _versioned, "evaluation", recipe, [draft])
            add(keys.asset_key("release", recipe), _versioned, "release", recipe, [evaluation])
    return list(assets.values())


def _asset(stage: str, recipe: Recipe, source: Source | None, **options: Any) -> Callable[..., dg.AssetsDefinition]:
    asset = dg.asset(
        key=keys.asset_key(stage, recipe, source),
        description=DESCRIPTIONS[stage],
        group_name=keys.dataset_name(source) if source else keys.recipe_name(recipe),
        kinds={KINDS.get(stage, "pytorch")},
        required_resource_keys={"worker"},
        op_tags=config.op_tags(recipe, stage),
        pool=config.POOL if recipe.gpus(stage) else None,
        **options,
    )

    def decorate(body: Callable[[Context], Iterator[Any]]) -> dg.AssetsDefinition:
        @wraps(body)
        def guarded(context: Context) -> Iterator[Any]:
            with discreet():
                yield from body(context)

        return asset(guarded)

    return decorate


def _claimed(recipe: Recipe) -> Pipeline:
    """Return the recipe's pipeline, once it has its name and gc spares what it computes, even with the sensor off."""
    record_gc_root(pipeline := Pipeline(recipe), alone=False)
    return pipeline


def _first_claimed(sharers: Sharers) -> tuple[Pipeline, Source]:
    """Return the pipeline and the source of the first recipe that has its name, and whose target is there."""
    recipe, written = sharers[0]
    try:
        pipeline = _claimed(recipe)
    except UserError:
        if sharers[1:]:
            return _first_claimed(sharers[1:])
        raise
    return pipeline, next(source for source in pipeline.sources if source.id == written.id)


def _source(sharers: Sharers) -> dg.AssetsDefinition:
    @_asset("source", *sharers[0])
    def body(context: Context) -> Iterator[dg.MaterializeResult]:
        pipeline, source = _first_claimed(sharers)
        snapshot = ingest(source, pipeline.store, context.resources.worker.progress)
        context.instance.add_dynamic_partitions(keys.chunk_partitions(source), [c.key for c in snapshot.chunks])
        version = dg.DataVersion(metadata.snapshot_fingerprint(snapshot))
        yield dg.MaterializeResult(metadata=metadata.of_snapshot(snapshot), data_version=version)

    return body


def _chunked(stage: str, sharers: Sharers, deps: list[dg.AssetKey]) -> dg.AssetsDefinition:
    recipe, source = sharers[0]
    # A streaming step turns each chunk green as it commits, but Dagster skips the steps after it in
    # the same run. So only the last and longest of the chunked stages streams.
    streams = stage == "states"
    partitions = dg.DynamicPartitionsDefinition(name=keys.chunk_partitions(source))
    policy = dg.BackfillPolicy.multi_run(chunks_per_run(recipe, stage))
    check = dg.AssetCheckSpec("capture_check", asset=keys.asset_key(stage, recipe, source), description=CAPTURE_CHECK)
    options = {"output_required": False, "check_specs": [check]} if streams else {}

    @_asset(stage, recipe, source, deps=deps, partitions_def=partitions, backfill_policy=policy, **options)
    def body(context: Context) -> Iterator[dg.AssetMaterialization | dg.MaterializeResult | dg.AssetCheckResult]:
        pipeline, source = _first_claimed(sharers)
        worker, chunks = context.resources.worker, context.partition_keys
        digests = [digest_of(source, pipeline.store, chunk) for chunk in chunks]
        manifests = getattr(worker, stage)(pipeline, digests)
        done, version = {}, metadata.data_version(pipeline.folder(stage))
        try:
            for manifest, chunk, digest in zip(manifests, chunks, digests, strict=True):
                artifact, done[chunk] = pipeline.artifact(stage, digest), manifest
                shown = metadata.of_artifact(artifact, manifest)
                if stage == "tokens":
                    shown |= metadata.masked_sample(artifact, worker.sampler(pipeline).tokenizer)
                if streams:
                    tags = {queries.DATA_VERSION: version}
                    yield dg.AssetMaterialization(context.asset_key, partition=chunk, metadata=shown, tags=tags)
                else:
                    context.add_asset_metadata(shown, partition_key=chunk)
        except CheckFailed as failure:
            yield dg.AssetCheckResult(passed=False, description=escape_markdown(redact(str(failure))))
            raise
        yield metadata.capture_check(done) if streams else dg.MaterializeResult(data_version=dg.DataVersion(version))

    return body


def _versioned(stage: str, recipe: Recipe, deps: list[Any]) -> dg.AssetsDefinition:
    partitions = dg.DynamicPartitionsDefinition(name=keys.version_partitions(recipe))
    key = keys.asset_key(stage, recipe)
    checks = [dg.AssetCheckSpec(name, asset=key, description=text) for name, text in CHECKS.get(stage, {}).items()]
    options: dict[str, Any] = {"backfill_policy": dg.BackfillPolicy.multi_run(1), "check_specs": checks}
    if stage == "release" and (link := report_server.link(recipe.name)):
        options["metadata"] = {"reports": dg.MetadataValue.url(link)}

    @_asset(stage, recipe, None, deps=deps, partitions_def=partitions, **options)
    def body(context: Context) -> Iterator[dg.MaterializeResult | dg.AssetCheckResult]:
        pipeline, worker, name = _claimed(recipe), context.resources.worker, context.partition_key
        if not (version := next((v for v in pipeline.versions() if v.name == name), None)):
            raise UserError(f"The store has no version {name}. `hs-assets run` makes versions.")
        check, shown = None, {}
        if stage == "release":
            manifest, decision = gate.release(pipeline, version, worker.progress, worker.close)
            check, shown = metadata.gate_check(decision), metadata.of_release(Drafts(pipeline), version)
        elif stage == "evaluation":
            try:
                manifest = worker.evaluation(pipeline, version.inputs)
            except CheckFailed as failure:
                yield metadata.served_check(name, str(failure), passed=False)
                gate.withdraw_if_refuted(pipeline, version)
                raise
            served = "vLLM did as predicted." if manifest.facts.get("served") else "It was not run in vLLM."
            check = metadata.served_check(name, served, passed=True)
        else:
            executor.train_on_nodes_if_needed(context, pipeline, version.inputs)
            manifest = worker.draft(pipeline, version.inputs)
        result = outcome(pipeline, stage, version)
        described = metadata.of_artifact(result, manifest)
        if stage == "release":
            del described["path"]  # there, it is the released draft's
        yield dg.MaterializeResult(
            metadata=described | shown,
            data_version=dg.DataVersion(metadata.data_version(result.path)),
            check_results=[check] if check else [],
        )

    return body


def worker_resource(worker: Worker | None = None) -> dict[str, dg.ResourceDefinition]:
    @dg.resource(description="Runs the stages.")
    def own(context: dg.InitResourceContext) -> Iterator[Worker]:
        with discreet(), lease(Store()), closing(Worker(LoggedProgress(context.log))) as fresh:
            yield fresh

    return {"worker": dg.ResourceDefinition.hardcoded_resource(worker) if worker else own}
