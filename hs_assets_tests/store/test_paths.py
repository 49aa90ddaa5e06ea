"""store/paths.py builds every path that we write, and recognises each of them."""

import ast
import re

import pytest

from hs_assets.store import paths
from hs_assets.store.paths import Kind, StoreLayout
from hs_assets_tests.support.tiny import ROOT

ID, UUID, WRITER = "0a" * 10, "1b" * 16, "2c" * 8
FIELDS = {
    "id": ID,
    "lease": f"{WRITER}.work",
    "name": "a{b}",
    "number": "007",
    "stage": "date",
    "uuid": UUID,
    "version": "v0001",
}
LAYOUT = StoreLayout(["answers", "tokens", "states"])


def example(template):
    return template(*(FIELDS[field] for field in re.findall(r"\{(\w+)\}", template.text)))


@pytest.mark.parametrize("template", paths.TEMPLATES, ids=lambda template: template.text)
def test_gc_recognises_every_path_that_can_be_built(template):
    path = example(template)
    files = {
        Kind.ARTIFACT: [f"{path}/manifest.json", f"{path}/{WRITER}/anything", f"{path}/saved/{UUID}.json"],
        Kind.RECORD: [path, f"copies/{path}"],
        Kind.METRICS: [f"{path}/events.out.tfevents.1"],
        Kind.NESTED_STORE: [f"{path}/{example(paths.version)}"],
    }.get(template.kind, [path])
    kind = Kind.SCRATCH if template.kind is Kind.NESTED_STORE else template.kind
    unit = "meetings/a{b}" if template is paths.rendezvous else path
    assert [LAYOUT.classify(file) for file in files] == [(kind, unit)] * len(files)
    assert [other for other in paths.TEMPLATES if other.matches(path)] == [template]
    assert "/" not in path or path.partition("/")[0] in LAYOUT.folders


def test_a_file_that_is_not_in_place_yet_is_scratch():
    for file in (paths.staged(example(paths.owner), UUID), paths.staged(f"{paths.draft(ID)}/manifest.json", UUID)):
        assert LAYOUT.classify(file) == (Kind.SCRATCH, file)


@pytest.mark.parametrize(
    "file",
    ["drafts/mine/manifest.json", f"drafts/{ID}/notes.txt", "versions/chat/v1xjson", "trials/a/notes.txt", "leases/a"],
)
def test_a_users_file_is_not_taken_for_ours(file):
    assert LAYOUT.classify(file) is None


def test_a_new_stage_needs_no_new_template():
    chunk = paths.chunk("word_counts", ID, ID)
    layout = StoreLayout(["word_counts"])
    assert LAYOUT.classify(f"{chunk}/manifest.json") is None
    assert layout.classify(f"{chunk}/manifest.json") == (Kind.ARTIFACT, chunk) and "word_counts" in layout.folders


def test_folders_follow_from_the_template():
    folders = [paths.snapshot.folder(), paths.snapshot.folder(ID), paths.report.folder("chat")]
    assert folders == ["datasets", f"datasets/{ID}/snapshots", "reports/chat"]
    with pytest.raises(TypeError):
        paths.draft(ID, ID)


def test_no_other_module_spells_a_store_folder():
    folder = re.compile(rf"/?({'|'.join(LAYOUT.folders)})/")
    spelt = []
    for file in sorted((ROOT / "hs_assets").rglob("*.py")):
        if file == ROOT / "hs_assets/store/paths.py":
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            if is_text(node) and folder.match(node.value):
                spelt.append((file.name, node.value))
            is_method_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
            if is_method_call and node.func.attr in ("names", "files", "delete", "url"):
                spelt += [(file.name, one.value) for one in node.args if is_text(one) and one.value in LAYOUT.folders]
    assert spelt == []


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)
