"""Stored states that hold more layers than a recipe needs."""

import pytest
import torch

from hs_assets.stages.worker import Worker
from hs_assets.tools.gc_roots import folders_of, folders_of_spec
from hs_assets.tools.stored_states import export_states
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.tiny import sums


def results(project):
    pipeline = project.capture("narrow")
    inputs = pipeline.version().inputs
    assert folders_of_spec(inputs) == folders_of(pipeline)
    draft = Worker().draft(pipeline, inputs)
    out = project.store.parent / "export"
    export_states(pipeline, "specforge", out, Progress())
    exported = {file.name: torch.load(file)["aux_hidden_state"].tolist() for file in out.glob("*.ckpt")}
    return inputs.fingerprint, draft.files["model.safetensors"], exported


@pytest.mark.parametrize(("method", "codec"), [("eagle3", "int8"), ("mtp", "int4")])
def test_they_give_the_same_draft_and_export_with_nothing_captured(project, monkeypatch, method, codec):
    project.data(sums(0, 8))
    project.recipe("wide", states={"layers": [0, 1, 3, 4, 6], "codec": codec})
    project.recipe("narrow", states={"codec": codec}, draft={"type": method, "epochs": 1})
    project.capture("wide")
    from_wide = results(project)
    assert project.count("states") == 1
    monkeypatch.setenv("HS_ASSETS_HOME", str(project.folder / "alone"))
    assert results(project) == from_wide


def test_states_of_other_rows_or_layers_are_not_taken_and_the_first_choice_stands(project):
    project.data(sums(0, 8))
    project.data(sums(8, 16), "other.jsonl")
    project.recipe("others", dataset={"path": "other.jsonl"}, states={"layers": [1, 3, 4, 6]})
    project.recipe("overlapping", states={"layers": [1, 3, 5, 6]})
    project.recipe("later", states={"layers": [0, 1, 3, 4]})
    project.recipe()
    project.capture("others")
    project.capture("overlapping")
    assert project.tokenize().states.layers == [1, 3, 4]
    project.capture("later")
    assert project.pipeline().states.layers == [1, 3, 4]
