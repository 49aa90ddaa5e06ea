import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hs_assets.cli import display
from hs_assets.cli.summary import print_status
from hs_assets.recipe.engines import EngineInfo
from hs_assets.tokens.chunks import read_samples
from hs_assets_tests.support.project import COMMAND
from hs_assets_tests.support.tiny import sums

LONG = "word " * 100
TYPERS_OWN = {"annotated_doc", "click", "shellingham", "typing_extensions"}


def test_a_run_prints_plain_lines_and_no_chatter(project):
    project.data(sums(0, 20))
    project.recipe()
    result = project.cli("run", "demo.yaml")
    assert result.returncode == 0
    expected = r"(reading main|tokens|states|draft|evaluation|release): \d|Loading the target in the \w+ engine to "
    assert [line for line in result.stderr.splitlines() if not re.match(expected, line)] == []
    assert "\x1b" not in result.stdout + result.stderr
    assert project.status()["drafts"][0]["path"] in result.stdout


def test_plan_foresees_the_tokens_of_a_run(project, cli):
    project.data(sums(0, 10))
    project.recipe()
    status, output, _ = cli("plan", "demo.yaml", "--json")
    assert (status, project.count("states")) == (0, 0)
    project.tokenize()
    assert json.loads(output)["tokens"] == project.status()["stages"]["tokens"]["tokens"]


def test_plan_gives_tokens_and_bytes_where_the_target_cannot_run(project, cli, monkeypatch):
    monkeypatch.setattr(EngineInfo, "installed", property(lambda engine: engine.package != "vllm"))
    project.data(sums(0, 5))
    project.recipe(states={"engine": "vllm"}, answers={"regenerate": True})
    status, output, _ = cli("plan", "demo.yaml")
    assert status == 0
    assert all(text in output for text in ("in 1 chunk,", "recorded answers", "States: ", "not measured", "needs vLLM"))
    project.recipe("recorded")
    project.tokenize("recorded")
    assert f"about {project.status('recorded')['stages']['tokens']['tokens']:,} tokens" in output
    project.data([{"question": "Why?"}])
    assert "only the target can size it" in cli("plan", "demo.yaml")[2]


def test_status_gives_old_drafts_a_line_and_a_serving_line_only_to_the_released(capsys):
    blank = dict.fromkeys(["new_rows", "parent", "predicted", "served", "speeds", "report", "rolled_back"])
    blank |= dict.fromkeys(["sglang_command", "sglang_problem", "vllm_problem", "measured_on"])
    drafts = [
        blank
        | {"version": f"v{n}", "path": "p", "released": n == 2, "command": f"serve {n}", "problems": []}
        | {"gate": {"passed": n <= 2, "why": f"why {n}"}}
        for n in range(1, 7)
    ]
    rows = {"read": 0, "kept": 0, "truncated": 0, "answers_cut": 0, "dropped": {}}
    state = {"rows": rows, "stages": {}, "changed": {}, "drafts": drafts, "released": "v2", "given_up": []}
    state["production"] = None
    print_status(state)
    output = capsys.readouterr().out
    assert re.findall(r"(?:why|serve) \d", output) == ["why 2", "serve 2", "why 4", "why 5", "why 6"]
    assert (output.count("Draft v"), "is lost" in output) == (6, False)
    print_status(state | {"drafts": drafts[:1]})
    assert "The released draft, v2, is lost" in capsys.readouterr().out


def test_an_unknown_stage_is_refused_with_the_nearest(project, cli):
    project.recipe()
    status, _, error = cli("run", "demo.yaml", "--until", "state")
    assert (status, "Did you mean 'states'?" in error, project.store.exists()) == (1, True, False)


def test_the_version(cli):
    assert re.fullmatch(r"hs-assets \d+\.\d+\S*\n", cli("--version")[1])


def test_progress_gives_the_rate_and_the_time_left(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(display.time, "monotonic", lambda: now[0])
    with display.display() as progress:
        progress.start("states", 10_000, "tokens")
        for now[0] in (10.0, 20.0):
            progress.advance(1000)
        progress.start("answers", 8, "rows")
        for now[0] in (34.999, 35.0):
            progress.advance(1)
    assert capsys.readouterr().err.splitlines()[1:] == [
        "states: 2,000/10,000 tokens, 100/s, 0:01:20 left",
        "states: 2,000 tokens in 0:00:20, 100/s",
        "answers: 0/8 rows",
        "answers: 2/8 rows",
        "answers: 2 rows in 0:00:15, 0.13/s",
    ]


def test_status_accounts_for_every_row_before_and_after_a_run(project, cli):
    awkward = [{"question": LONG, "answer": "a"}, {"question": "q", "answer": LONG}, {"question": "q", "answer": ""}]
    project.data([*sums(0, 10), *sums(0, 1), *awkward])
    project.recipe(tokens={"max_length": 64})
    before = json.loads(cli("status", "demo.yaml", "--json")[1])
    assert (before["rows"]["read"], before["stages"]["states"]["done"], before["drafts"]) == (0, 0, [])
    assert cli("run", "demo.yaml", "--until", "tokens")[0] == 0
    assert project.count("states") == 0
    assert cli("run", "demo.yaml")[0] == 0
    status = json.loads(cli("status", "demo.yaml", "--json")[1])
    assert (status["rows"]["read"], status["rows"]["kept"], status["rows"]["truncated"]) == (14, 11, 1)
    assert status["rows"]["dropped"] == {"duplicate": 1, "no answer": 1, "prompt over tokens.max_length": 1}
    assert [(stage["done"], stage["total"]) for stage in status["stages"].values()] == [(2, 2)] * 3 + [(1, 1)] * 3
    assert status["stages"]["states"]["tokens"] == status["stages"]["tokens"]["tokens"] > 0
    [draft] = status["drafts"]
    assert (draft["version"], draft["released"], draft["served"]) == ("v0001", True, None)
    assert len(draft["predicted"]["per_position"]) == 3
    assert {file.name for file in Path(draft["path"]).iterdir()} >= {"config.json", "model.safetensors"}
    assert "1 dropped, duplicate" in (output := cli("status", "demo.yaml")[1])
    assert f"(it has not been run in vLLM yet):\n    vllm serve {project.target} " in output


def test_show_keeps_the_sources_order_and_shows_what_is_stored(project, cli):
    rows = sums(0, 7)[::-1]
    project.data(rows)
    project.recipe()
    shown = [json.loads(line) for line in cli("show", "demo.yaml", "conversations", "--json")[1].splitlines()]
    assert [(row["id"], row["messages"][1]["content"]) for row in shown] == [(r["id"], r["answer"]) for r in rows]
    shown = [json.loads(line) for line in cli("show", "demo.yaml", "tokens", "--json")[1].splitlines()]
    pipeline = project.tokenize()
    stored = read_samples(pipeline.artifact("tokens", pipeline.inputs().chunks[0].digest))
    assert shown == [{"id": s.id, "input_ids": s.input_ids.tolist(), "loss_mask": s.loss_mask.tolist()} for s in stored]


def test_show_checks_the_mask_before_the_target_has_answered(project, cli):
    project.data(sums(0, 2))
    project.recipe(answers={"regenerate": True})
    _, output, error = cli("show", "demo.yaml", "tokens")
    assert "⟦The value of the sum is 0.<end>⟧" in output and "the recorded ones stand in" in error
    assert "no answers yet. First run" in cli("show", "demo.yaml", "tokens", "--json")[2]
    project.data([{"question": "Why?"}])
    assert "no answers yet. First run" in cli("show", "demo.yaml", "tokens")[2]


@pytest.mark.parametrize("what", ["conversations", "tokens"])
def test_show_prints_data_as_text(project, cli, what):
    project.data([{"id": "[red]\x1b[2J", "question": "[/bold] :smile:", "answer": "\x1b]0;title\x07"}])
    project.recipe()
    status, output, _ = cli("show", "demo.yaml", what)
    assert status == 0
    assert "\x1b" not in output
    assert all(text in output for text in ("[red]\\x1b[2J", "[/bold] :smile:", "\\x1b]0;title\\x07"))
    assert ("⟦" in output) == (what == "tokens")


@pytest.mark.parametrize(
    ("rows", "recipe", "message"),
    [
        (sums(0, 4), {"draft": {"epoks": 1}}, "unknown key 'draft.epoks'. Did you mean 'epochs'?"),
        (sums(0, 4), {"dataset": {"path": "gone.jsonl"}}, "gone.jsonl does not exist"),
        ([{"ask": "a", "retort": "b"}], {}, "(ask, retort)"),
        ([{"question": "a", "answer": ""}], {}, "has no usable row"),
        (sums(0, 4), {"states": {"layers": [1, 8]}}, "layer 8 is out of range"),
        (sums(0, 4), {"target": {"model": "./gone"}}, "gone, which does not exist"),
        (sums(0, 4), {"target": {"chat_template": "gone.jinja"}}, "gone.jinja"),
    ],
    ids=["key", "file", "columns", "no row", "layer", "model", "template"],
)
def test_a_mistake_ends_with_one_message_before_any_state_is_computed(project, cli, rows, recipe, message):
    project.data(rows)
    project.recipe(**recipe)
    status, output, error = cli("run", "demo.yaml")
    assert (status, output) == (1, "")
    [line] = [line for line in error.splitlines() if not re.match(r"(reading main|tokens): \d", line)]
    assert line.startswith("Error: ")
    assert message in line
    assert project.count("states") == 0


def test_a_mistake_inside_an_asset_shows_no_traceback(project):
    project.data([{"ask": "a"}])
    project.recipe()
    result = project.cli("run", "demo.yaml")
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)


def test_show_says_what_it_passed_over(project, cli):
    project.data([{"question": "<image>", "answer": "a"}, {"question": LONG, "answer": "a"}, *sums(0, 9)])
    project.recipe(tokens={"max_length": 64})
    assert "Dropped 1 of the 6 rows read: image" in cli("show", "demo.yaml", "conversations")[1]
    assert "Dropped 2 of the 7 rows read: " in cli("show", "demo.yaml", "tokens")[1]
    _, output, error = cli("show", "demo.yaml", "tokens", "--json")
    assert len([json.loads(line) for line in output.splitlines()]) == 9
    assert all(text in error for text in ("Dropped 2 of the 11", "data.jsonl, line 1", "prompt over tokens.max_length"))


def test_help_imports_no_library_but_typer():
    code = "import atexit, sys; was = set(sys.modules); atexit.register(lambda: print(*set(sys.modules) - was)); "
    result = subprocess.run([*COMMAND[:-1], code + COMMAND[-1], "--help"], capture_output=True, text=True, check=True)
    loaded = {name.partition(".")[0] for name in result.stdout.splitlines()[-1].split()} - sys.stdlib_module_names
    assert {"hs_assets", "typer"} <= loaded <= {"hs_assets", "typer", *TYPERS_OWN}


@pytest.mark.parametrize("moment", ["hs_assets.tools.preflight.check_machine", "hs_assets.stages.worker.tokenize"])
def test_ctrl_c_says_how_to_resume(project, cli, monkeypatch, moment):
    project.data(sums(0, 4))
    project.recipe("my demo")
    with monkeypatch.context() as patch:
        patch.setattr(moment, lambda *_: (signal.raise_signal(signal.SIGINT), time.sleep(5)))
        before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        status, _, error = cli("run", "my demo.yaml", "--until", "tokens")
        signal.signal(signal.SIGINT, before)
    assert status == 130
    assert error.endswith("the same command resumes: hs-assets run 'my demo.yaml' --until tokens\n")
    assert cli("run", "my demo.yaml", "--until", "tokens")[0] == 0
