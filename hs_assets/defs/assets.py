"""Assets generated from recipes, with no network and no look at the data."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cache
from typing import Any

import dagster as dg

from hs_assets.conversations.ingest import digest_of, ingest
from hs_assets.conversations.source import Source
from hs_assets.defs import keys, kubernetes, metadata, runs
from hs_assets.defs.logged import LoggedProgress
from hs_assets.defs.planner import chunks_per_run
from hs_assets.errors import CheckFailed, UserError
from hs_assets.pipeline import Pipeline, chunked_stages, sources_of
from hs_assets.recipe import Recipe
from hs_assets.stages import Worker
from hs_assets.tokens.samples import Sampler
from hs_assets.training.versions import list_versions

Context = dg.AssetExecutionContext

DESCRIPTIONS = {
    "source": "Reads the dataset's files and seals new rows into chunks.",
    "conversations": "Rows in one form, whatever shape the files had.",
    "answers": "The conversations with every answer written by the target.",
    "tokens": "Token ids from the target's chat template, with a mask over what it would generate.",
    "states": "The target's hidden states for every token.",
    "draft": "A trained draft, in a folder that vLLM and SGLang load.",
    "evaluation": "The draft's acceptance: predicted, and measured in vLLM where that is installed.",
}
CAPTURE_CHECK = "The states give the log-probabilities that the engine gave, and the first layer is transformers'."
KINDS = {"source": "python", "conversations": "parquet", "tokens": "huggingface"}


def build_assets(recipes: Iterable[Recipe]) -> list[dg.AssetsDefinition]:
    """Recipes that agree on a stage get one asset for it."""
    pairs = [(recipe, source) for recipe in recipes for source in sources_of(recipe)]
    assets: dict[dg.AssetKey, dg.AssetsDefinition] = {}

    def add(key: dg.AssetKey, build: Callable[..., dg.AssetsDefinition], *arguments: Any) -> None:
        if key not in assets:
            assets[key] = build(*arguments)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)  # backfill policies
        for recipe, source in pairs:
            add(keys.asset_key("source", recipe, source), _source, recipe, source)
            # Recipes that set different limits on one dataset each have a source, and fill the same chunks.
            deps = {keys.asset_key("source", *pair) for pair in pairs if pair[1].id == source.id}
            for stage in chunked_stages(recipe):
                add(key := keys.asset_key(stage, recipe, source), _chunked, stage, recipe, source, sorted(deps))
                deps = {key}
        for recipe, _ in pairs:
            states = [keys.asset_key(chunked_stages(recipe)[-1], recipe, source) for source in sources_of(recipe)]
            fan_in = [dg.AssetDep(key, partition_mapping=dg.AllPartitionMapping()) for key in states]
            add(draft := keys.asset_key("draft", recipe), _versioned, "draft", recipe, fan_in)
            add(keys.asset_key("evaluation", recipe), _versioned, "evaluation", recipe, [draft])
    return list(assets.values())


def _asset(stage: str, recipe: Recipe, source: Source | None, **options: Any) -> Callable[..., dg.AssetsDefinition]:
    return dg.asset(
        key=keys.asset_key(stage, recipe, source),
        description=DESCRIPTIONS[stage],
        group_name=keys.dataset_name(source) if source else keys.recipe_name(recipe),
        kinds={KINDS.get(stage, "pytorch")},
        required_resource_keys={"worker"},
        op_tags=kubernetes.op_tags(recipe, stage),
        pool=kubernetes.pool(recipe, stage),
        **options,
    )


def _source(recipe: Recipe, source: Source) -> dg.AssetsDefinition:
    @_asset("source", recipe, source)
    def body(context: Context) -> dg.MaterializeResult:
        snapshot = ingest(source, Pipeline(recipe).store, context.resources.worker.progress)
        context.instance.add_dynamic_partitions(keys.chunk_partitions(source), [c.key for c in snapshot.chunks])
        version = dg.DataVersion(metadata.snapshot_fingerprint(snapshot))
        return dg.MaterializeResult(metadata=metadata.of_snapshot(snapshot), data_version=version)

    return body


def _chunked(stage: str, recipe: Recipe, source: Source, deps: list[dg.AssetKey]) -> dg.AssetsDefinition:
    # A streaming step turns each chunk green as it commits, but Dagster skips the steps after it in
    # the same run. So only the last and longest of the chunked stages streams.
    streams = stage == "states"
    partitions = dg.DynamicPartitionsDefinition(name=keys.chunk_partitions(source))
    policy = dg.BackfillPolicy.multi_run(chunks_per_run(recipe, stage))
    check = dg.AssetCheckSpec("capture_check", asset=keys.asset_key(stage, recipe, source), description=CAPTURE_CHECK)
    options = {"output_required": False, "check_specs": [check]} if streams else {}

    @_asset(stage, recipe, source, deps=deps, partitions_def=partitions, backfill_policy=policy, **options)
    def body(context: Context) -> Iterator[dg.AssetMaterialization | dg.MaterializeResult | dg.AssetCheckResult]:
        pipeline, chunks = Pipeline(recipe), context.partition_keys
        digests = [digest_of(source, pipeline.store, chunk) for chunk in chunks]
        manifests = getattr(context.resources.worker, stage)(pipeline, digests)
        done, version = {}, metadata.data_version(pipeline.folder(stage))
        tokenizer = cache(lambda: Sampler.load(pipeline.target, pipeline.tokens).tokenizer)
        try:
            for manifest, chunk, digest in zip(manifests, chunks, digests, strict=True):
                shown, done[chunk] = metadata.of_artifact(pipeline.artifact(stage, digest), manifest), manifest
                if stage == "tokens":
                    shown |= metadata.masked_sample(pipeline.artifact(stage, digest), tokenizer)
                if streams:
                    tags = {runs.DATA_VERSION: version}
                    yield dg.AssetMaterialization(context.asset_key, partition=chunk, metadata=shown, tags=tags)
                else:
                    context.add_asset_metadata(shown, partition_key=chunk)
        except CheckFailed as failure:
            yield dg.AssetCheckResult(passed=False, description=str(failure))
            raise
        yield metadata.capture_check(done) if streams else dg.MaterializeResult(data_version=dg.DataVersion(version))

    return body


def _versioned(stage: str, recipe: Recipe, deps: list[Any]) -> dg.AssetsDefinition:
    partitions = dg.DynamicPartitionsDefinition(name=keys.version_partitions(recipe))

    @_asset(stage, recipe, None, deps=deps, partitions_def=partitions, backfill_policy=dg.BackfillPolicy.multi_run(1))
    def body(context: Context) -> dg.MaterializeResult:
        pipeline = Pipeline(recipe)
        versions = {version.name: version.inputs for version in list_versions(pipeline.store, recipe.name)}
        if not (inputs := versions.get(context.partition_key)):
            raise UserError(f"The store has no version {context.partition_key}. `hs-assets run` makes versions.")
        manifest = getattr(context.resources.worker, stage)(pipeline, inputs)
        result = pipeline.result(stage, inputs)
        version = dg.DataVersion(metadata.data_version(result.path))
        return dg.MaterializeResult(metadata=metadata.of_artifact(result, manifest), data_version=version)

    return body


def worker_resource(worker: Worker | None = None) -> dict[str, dg.ResourceDefinition]:
    @dg.resource(description="Runs the stages.")
    def own(context: dg.InitResourceContext) -> Iterator[Worker]:
        with closing(Worker(LoggedProgress(context.log))) as fresh:
            yield fresh

    return {"worker": dg.ResourceDefinition.hardcoded_resource(worker) if worker else own}
