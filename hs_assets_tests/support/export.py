from hs_assets.states import export as formats
from hs_assets.utils.progress import Progress


def exported(project, name):
    pipeline, out = project.pipeline(), project.folder / name
    formats.export(name, pipeline.store, pipeline.states, pipeline.target, pipeline.inputs().chunks, out, Progress())
    return out
