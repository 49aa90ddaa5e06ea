"""The card and the report: their figures, and that neither secrets nor markup get through."""

import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from hs_assets.defs.local.instance import local_instance
from hs_assets.evaluation.sample import SAMPLE_PROMPT
from hs_assets.release.documents import escape_markdown
from hs_assets.stages.worker import Worker
from hs_assets.utils.secrets import redact, without_secrets
from hs_assets_tests.support import tiny
from hs_assets_tests.support.nights import night, write_recipe
from hs_assets_tests.support.tiny import sums

HOSTILE = "</pre><img src=x onerror=alert(1)>![a](//x.invalid/a)\x1b[2J{{ 7*7 }}"
SECRETS = {"hf_token": "hf_in_the_recipe_1", "api_key": ["key_in_the_recipe_2"]}
ARGUMENTS = SECRETS | {"download_dir": "https://me:in_a_url_3@host.invalid/a?sig=in_a_query_4", "max_num_seqs": 8}
ENVIRONMENT = {"HF_TOKEN": "hf_in_the_environment_5", "AWS_SECRET_ACCESS_KEY": "in_the_environment_6"}
LEAK = re.compile(r"in_the_recipe|in_a_url|in_a_query|in_the_environment")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_card_and_the_report_give_the_versions_figures(released, cli):
    [draft] = released.status()["drafts"]
    card, page = Path(draft["card"]).read_text(), Page(Path(draft["report"]).read_text())
    length, weights = f"{draft['predicted']['length']:.2f}", released.pipeline().target.pin.weights
    assert all(
        words in card for words in (length, weights, "| main | 64 |", "| draft.epochs | 4 |", Path(draft["path"]).name)
    )
    assert all(
        words in page.text for words in (length, "Passed the gate", "Time it before you deploy it", SAMPLE_PROMPT)
    )
    assert all(f"easured on {draft['measured_on']}" in text.replace("&#39;", "'") for text in (card, page.text))
    assert draft["measured_on"].startswith("the target's greedy answers")
    assert all("dataset main" in text and "all prompts" not in text for text in (card, page.text))  # they are the same
    assert "svg" in page.tags and not page.attributes & {"src", "href"}
    assert Path(draft["report"]).as_uri() in cli("status", "demo.yaml")[1]
    assert cli("report", "demo.yaml")[1] == f"{(released.folder / 'demo-v0001.html').as_uri()}\n"
    assert draft["path"] in (released.folder / "demo-v0001.html").read_text()
    assert "has no version 'v9'" in cli("report", "demo.yaml", "v9")[2]


def test_a_draft_for_other_weights_gets_no_line_that_serves_it_with_the_present_ones(released, cli, tmp_path):
    assert "vllm serve" in cli("status", "demo.yaml")[1]
    released.target = tiny.save_target(tmp_path / "other", seed=1)
    write_recipe(released)
    assert cli("report", "demo.yaml")[0] == 0  # which pins the new target
    output, page = cli("status", "demo.yaml")[1], (released.folder / "demo-v0001.html").read_text()
    assert "Draft v0001 (released)" in output and "made for other weights" in page
    assert "vllm serve" not in output + page


def test_status_counts_the_version_that_new_settings_call_for(released):
    write_recipe(released, {"epochs": 5})
    stage = released.status()["stages"]["draft"]
    assert (stage["done"], stage["total"]) == (1, 2)


def test_status_says_when_a_source_has_changed(released, cli):
    released.tokenize()
    assert released.status()["changed"] == {"main": False}
    released.data(sums(0, 65))
    assert "Dataset 'main' has changed" in cli("status", "demo.yaml")[1]


def test_no_secret_is_written_anywhere_and_a_datasets_text_stays_text(project, cli, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    rows = [{"id": HOSTILE, "question": f"{HOSTILE} {n}", "answer": HOSTILE * (n > 0)} for n in range(12)]
    project.data(rows)
    project.data([{"question": f"{HOSTILE}? {n}", "category": HOSTILE[6 * (n % 2) :]} for n in range(4)], "asked.jsonl")
    (project.folder / "own.jinja").write_text(tiny.TEMPLATE + "{% if enable_thinking %}{% endif %}")
    write_recipe(
        project,
        {"epochs": 1},
        {"prompts": "asked.jsonl", "max_tokens": 8},
        datasets={"<img src=x>": {"path": "data.jsonl"}},
        states={"engine": "torch", "engine_args": ARGUMENTS},
        target={"chat_template": "own.jinja", "template_options": {"enable_thinking": False}},
    )
    with monkeypatch.context() as patch:  # a library's error that quotes what it was given

        def fail(*_):
            raise OSError(f"{ARGUMENTS} {ENVIRONMENT}")

        patch.setattr(Worker, "draft", fail)
        with pytest.raises(RuntimeError, match="max_num_seqs") as failure:
            project.run()
    said = [str(failure.value)]
    for command in (["run"], ["status"], ["status", "--json"], ["release"], ["report"]):
        status, output, error = cli(command[0], "demo.yaml", *command[1:])
        assert status == 0, error
        said += [output, error]
    assert not LEAK.search("".join(said)) and "\x1b" not in "".join(said)
    with local_instance() as instance:
        events = [str(entry) for run in instance.get_runs() for entry in instance.all_logs(run.run_id)]
    assert any("max_num_seqs" in event for event in events) and not LEAK.search("".join(events))
    assert not any("MarkdownMetadataValue" in event and "img" in event for event in events)
    written = [file for file in project.folder.rglob("*") if file.is_file() and file.name != "demo.yaml"]
    assert [file for file in written if LEAK.search(file.read_text("latin-1"))] == []

    [draft] = project.status()["drafts"]
    card = Path(draft["card"]).read_text()
    words = shlex.split(next(line for line in card.splitlines() if "vllm serve" in line))
    assert words[words.index("--default-chat-template-kwargs") + 1] == '{"enable_thinking": false}'
    assert "--max-num-seqs" in words and "enable\\_thinking | false" in card
    for page in map(Page, (Path(draft["report"]).read_text(), MarkdownIt().enable("table").render(card))):
        assert not page.tags & {"img", "a", "script"} and HOSTILE[:30] in page.text


def test_neither_a_report_nor_an_evaluation_holds_a_rows_or_a_prompts_text(released):
    dropped = {"id": "private-id", "question": "A private question", "answer": ""}
    released.data([*sums(0, 64), dropped])
    released.data([{"question": "A private prompt"}], "asked.jsonl")
    write_recipe(released, evaluation={"prompts": "asked.jsonl"})
    night(released)
    assert "private-id" in str(released.status()["rows"]["examples"])
    files = [file for name in ("reports", "evaluations") for file in (released.store / name).rglob("*.*")]
    assert len(files) == 12 and not any(re.search("private|What is|sum-", file.read_text()) for file in files)


def test_only_credentials_are_hidden():
    kept = {"max_num_batched_tokens": 8, "tokenizer": "a/b", "hf_overrides": {"eos_token_id": 2}, "x": "s3://a/b@c"}
    assert without_secrets(kept | SECRETS | {"extra": {"AWS_SECRET_ACCESS_KEY": "x"}}) == kept | {"extra": {}}
    assert (
        redact("at postgresql://me:p@ss@db:5432/x?password=a&b=c, why?a=b")
        == "at postgresql://***@db:5432/x?password=***&b=*** why?a=b"
    )


@pytest.mark.parametrize("text", [HOSTILE.replace("\x1b", ""), "a | b `c` *d* &amp; \\ <http://x.invalid> [a]: b"])
def test_escaped_markdown_renders_as_the_text(text):
    page = Page(MarkdownIt().render(f"x {escape_markdown(text)}"))
    assert (page.tags, page.text.strip()) == ({"p"}, f"x {text}")
