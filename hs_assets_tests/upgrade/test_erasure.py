"""After `gc --delete`, a removed row or evaluation prompt is in no file that we wrote."""

import json

import pyarrow.parquet as pq
import pytest
from safetensors.torch import load
from transformers import AutoTokenizer

from hs_assets.conversations.ingest import ingest
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.format_1 import PRODUCTION
from hs_assets_tests.support.stores import collect
from hs_assets_tests.support.tiny import sums

KEPT, ROW, PROMPT, BAD_ROW = "kq7kept", "zq7row", "zq7prompt", "zq7bad"


def holders(folders, text, tokenizer):
    """The files that hold the text: in their bytes, or decoded from Parquet's compressed text and token ids."""
    found = []
    for file in (file for folder in folders for file in folder.rglob("*") if file.is_file()):
        data = file.read_bytes()
        if file.suffix == ".parquet":
            rows = pq.read_table(file).to_pylist()
            data += (str(rows) + "".join(tokenizer.decode(row.get("input_ids") or []) for row in rows)).encode()
        elif file.name.startswith("part-"):
            samples = (ids.tolist() for name, ids in load(data).items() if name.endswith("input_ids"))
            data += "".join(map(tokenizer.decode, samples)).encode()
        if text.encode() in data:
            found.append(str(file))
    return found


def asking(text):
    return {"id": text, "question": f"What is {text}?", "answer": "It is not a sum."}


@pytest.mark.slow
def test_no_byte_of_the_store_or_the_home_holds_what_was_removed(project, cli, monkeypatch, tmp_path):
    folders = [project.folder / ".hs-assets", tmp_path / "store"]
    tokenizer = AutoTokenizer.from_pretrained(project.target)
    bad = {"messages": [{"role": BAD_ROW, "content": "Hello"}]}
    project.recipe(evaluation={"prompts": "prompts.jsonl", "samples": 2, "max_tokens": 4, "serve": False})
    project.data([asking(PROMPT), *sums(900, 901)], "prompts.jsonl")
    project.data([asking(ROW), asking(KEPT), bad, *sums(0, 10)])
    assert cli("run", "demo.yaml", "--trial", "--until", "tokens")[0] == 0  # its store lies in the home
    monkeypatch.setenv("HS_ASSETS_STORE", str(tmp_path / "store"))
    assert cli("run", "demo.yaml", "--trial", "--until", "tokens")[0] == 0
    assert cli("run", "demo.yaml")[0] == 0
    project.data([bad])
    assert BAD_ROW in cli("run", "demo.yaml")[2]  # a step of Dagster's fails, and the command quotes the row
    assert all(holders(folders, text, tokenizer) for text in (ROW, PROMPT, BAD_ROW))

    project.recipe(evaluation={"prompts": "others.jsonl", "samples": 2, "max_tokens": 4, "serve": False})
    project.data(sums(900, 902), "others.jsonl")
    project.data([asking(KEPT), *sums(0, 10)])
    assert cli("run", "demo.yaml")[0] == cli("gc", "--delete")[0] == 0
    assert [file for text in (ROW, PROMPT, BAD_ROW) for file in holders(folders, text, tokenizer)] == []
    assert any("part-" in file for file in holders(folders, KEPT, tokenizer))
    assert cli("verify", "demo.yaml")[0] == 0 and "Nothing to free" in cli("gc")[1]


def test_the_prompts_of_an_old_store_leave_its_records_and_reports(old):
    file, tokenizer = old.enter(PRODUCTION), AutoTokenizer.from_pretrained(old.root / "model")
    findings = [json.loads(file.read_text()) for file in old.store.glob("reports/chat/*/*/findings.json")]
    quoted = [row for row in sums(900, 903) if any(row["question"] in one["answer"]["prompt"] for one in findings)]
    assert quoted

    def read_and_collect():
        pipeline = Pipeline(load_recipe(file))
        record_gc_root(pipeline)
        pipeline.read_prompts()
        ingest(*pipeline.sources, pipeline.store, Progress())
        collect()

    read_and_collect()
    assert any("report.html" in file for file in holders([old.store], quoted[0]["question"], tokenizer))
    (file.parent / "prompts.jsonl").write_text(json.dumps(sums(950, 951)[0]))
    read_and_collect()
    for row in sums(900, 903):
        assert holders([old.root / "support/.hs-assets"], row["question"], tokenizer) == []
