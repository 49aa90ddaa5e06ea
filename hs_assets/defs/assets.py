"""The asset graph, generated from recipes with no network and no look at the data.

    source -> the chunked stages -> version -> the versioned stages

`source` adds a partition for each chunk of a dataset, and `version` one for each version of a recipe.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import dagster as dg

from hs_assets.defs import keys, queries, steps
from hs_assets.defs.k8s import config
from hs_assets.defs.local import report_server
from hs_assets.defs.logs import reporting_errors
from hs_assets.defs.resources import STORE, WORKER
from hs_assets.defs.steps import Context, Events, Sharers
from hs_assets.pipeline.pipeline import sources_of
from hs_assets.recipe import Recipe
from hs_assets.release.documents import escape_markdown
from hs_assets.stages.base import ChunkedStage, Stage
from hs_assets.stages.table import chunked_stages, versioned_stages

SOURCE_DESCRIPTION = "Reads the dataset's files and puts new rows into chunks."
ACCEPTANCE_CHECK_DESCRIPTION = "Production's acceptance length has not dropped below the evaluation's for long."
VERSION_DESCRIPTION = (
    "Pins the chunks and settings that a draft is trained from. In a backfill, it also runs the selected stages on the "
    "chunks and the version that are new since the launch."
)


def build_assets(recipes: Iterable[Recipe]) -> list[dg.AssetsDefinition]:
    """Return the recipes' assets. Recipes that agree on a stage share its asset, and the first decides its pod."""
    recipes = list(recipes)
    readers: dict[str, Sharers] = defaultdict(list)  # of each dataset, by the id of its source
    for recipe in recipes:
        for source in sources_of(recipe):
            readers[source.id].append((recipe, source))
    groups = _dataset_groups(readers)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)  # backfill policies
        assets = [asset for dataset in readers for asset in _dataset_assets(readers[dataset], groups[dataset])]
        return assets + [asset for recipe in recipes for asset in _recipe_assets(recipe)]


def _dataset_groups(readers: dict[str, Sharers]) -> dict[str, str]:
    """Return each dataset's group, named after its labels. Keys cannot be, since a label may change or be shared."""
    names = {dataset: f"dataset_{keys.slug('_'.join(_labels(sharers)))}" for dataset, sharers in readers.items()}
    uses = Counter(names.values())
    return {dataset: name if uses[name] == 1 else f"{name}_{dataset[:8]}" for dataset, name in names.items()}


def _labels(sharers: Sharers) -> list[str]:
    return sorted({source.label for _, source in sharers})


def _dataset_assets(readers: Sharers, group: str) -> list[dg.AssetsDefinition]:
    """Return one dataset's sources and chunked stages, for all the recipes that read it."""
    # Recipes that set different limits on the dataset each have a source, and fill the same chunks.
    sources: dict[dg.AssetKey, Sharers] = defaultdict(list)
    for recipe, source in readers:
        sources[keys.asset_key(keys.SOURCE, recipe, source)].append((recipe, source))
    assets = [_source_asset(key, sharers, group) for key, sharers in sources.items()]

    users: dict[dg.AssetKey, Sharers] = defaultdict(list)
    definitions: dict[dg.AssetKey, tuple[ChunkedStage, list[dg.AssetKey]]] = {}  # the stage and its dependencies
    for recipe, source in readers:
        deps = sorted(sources)
        for stage in chunked_stages(recipe):
            key = keys.asset_key(stage.name, recipe, source)
            users[key].append((recipe, source))
            definitions.setdefault(key, (stage, deps))
            deps = [key]
    return assets + [_chunked_asset(key, stage, users[key], deps, group) for key, (stage, deps) in definitions.items()]


def _source_asset(key: dg.AssetKey, sharers: Sharers, group: str) -> dg.AssetsDefinition:
    recipe, _ = sharers[0]
    upstream = {source.settings.upstream for _, source in sharers}
    return _asset(
        partial(steps.read_source, sharers=sharers),
        key=key,
        deps=[dg.AssetKey.from_user_string(name) for name in sorted(filter(None, upstream))],
        description=_for_dataset(sharers, SOURCE_DESCRIPTION),
        group_name=group,
        kinds={"python"},
        op_tags=config.op_tags(recipe, keys.SOURCE),
    )


def _chunked_asset(
    key: dg.AssetKey, stage: ChunkedStage, sharers: Sharers, deps: list[dg.AssetKey], group: str
) -> dg.AssetsDefinition:
    recipe, source = sharers[0]
    return _asset(
        partial(steps.run_chunked, stage=stage, sharers=sharers),
        **_stage_options(key, stage, recipe),
        description=_for_dataset(sharers, stage.description),
        group_name=group,
        deps=deps,
        partitions_def=dg.DynamicPartitionsDefinition(name=keys.chunk_partitions(source)),
        backfill_policy=dg.BackfillPolicy.multi_run(stage.chunks_per_run(recipe)),
        output_required=not steps.streams(stage),
    )


def _recipe_assets(recipe: Recipe) -> list[dg.AssetsDefinition]:
    """Return a recipe's `version` and its versioned stages."""
    last = chunked_stages(recipe)[-1].name
    all_chunks = [
        dg.AssetDep(keys.asset_key(last, recipe, source), partition_mapping=dg.AllPartitionMapping())
        for source in sources_of(recipe)
    ]
    assets = [_version_asset(recipe, all_chunks)]
    deps: list[Any] = [assets[0].key, *all_chunks]
    stages = versioned_stages(recipe)
    for stage in stages:
        key = keys.asset_key(stage.name, recipe)
        reports = report_server.link(recipe.name) if stage is stages[-1] else None
        asset = _asset(
            partial(steps.run_versioned, stage=stage, recipe=recipe),
            **_stage_options(key, stage, recipe),
            description=stage.description,
            group_name=keys.recipe_name(recipe),
            deps=deps,
            partitions_def=dg.DynamicPartitionsDefinition(name=keys.version_partitions(recipe)),
            backfill_policy=dg.BackfillPolicy.multi_run(1),
            metadata={"reports": dg.MetadataValue.url(reports)} if reports else None,
        )
        assets.append(asset)
        deps = [key]
    return [*assets, _monitor_asset(recipe, deps)] if recipe.monitor.metrics_url else assets


def _monitor_asset(recipe: Recipe, deps: list[dg.AssetKey]) -> dg.AssetsDefinition:
    key = keys.asset_key(keys.MONITOR, recipe)
    return _asset(
        partial(steps.monitor, recipe=recipe),
        key=key,
        description="The released draft's acceptance in production, from vLLM's /metrics.",
        group_name=keys.recipe_name(recipe),
        kinds={"python"},
        deps=deps,
        op_tags=config.op_tags(recipe, keys.SOURCE),
        check_specs=[dg.AssetCheckSpec("acceptance", asset=key, description=ACCEPTANCE_CHECK_DESCRIPTION)],
    )


def _version_asset(recipe: Recipe, all_chunks: list[dg.AssetDep]) -> dg.AssetsDefinition:
    # Where there is no chunk yet, only this dependency makes a backfill read the sources first.
    sources = [keys.asset_key(keys.SOURCE, recipe, source) for source in sources_of(recipe)]
    # Its pod is like that of `source`, but has no deadline: in a backfill it waits for runs that have their own.
    op_tags = config.op_tags(recipe, keys.SOURCE)
    del op_tags[config.CONFIG]["job_spec_config"]["active_deadline_seconds"]
    return _asset(
        partial(steps.make_version, recipe=recipe),
        key=keys.asset_key(keys.VERSION, recipe),
        description=VERSION_DESCRIPTION,
        group_name=keys.recipe_name(recipe),
        kinds={"python"},
        deps=[*sources, *all_chunks],
        op_tags=op_tags,
        output_required=False,
    )


def _stage_options(key: dg.AssetKey, stage: Stage, recipe: Recipe) -> dict[str, Any]:
    """Return the arguments of `dg.asset` that are made alike for both kinds of stage."""
    check = stage.check
    return {
        "key": key,
        "kinds": {stage.kind},
        "op_tags": config.op_tags(recipe, stage.name),
        "pool": config.POOL if recipe.gpus(stage.name) else None,
        "check_specs": [dg.AssetCheckSpec(check.name, asset=key, description=check.description)] if check else [],
    }


def _asset(step: Callable[[Context], Events], **options: Any) -> dg.AssetsDefinition:
    """Return an asset that runs a step, and keeps credentials and rows out of its errors."""

    def body(context: Context) -> Events:
        with reporting_errors(in_ui=queries.LOCAL_RUN not in context.run.tags):
            yield from step(context)

    return dg.asset(required_resource_keys={STORE, WORKER}, **options)(body)


def _for_dataset(sharers: Sharers, description: str) -> str:
    return f"{escape_markdown(', '.join(_labels(sharers)))}: {description}"
