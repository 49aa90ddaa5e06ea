"""MTP heads, new and fine-tuned, in a real vLLM. test_newest.py runs those that need its newest release."""

import json
import shlex

import pytest
from vllm import EngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hs_assets.utils.errors import UserError
from hs_assets_tests.support.endpoint import questions
from hs_assets_tests.support.mtp_heads import save_with_head
from hs_assets_tests.support.newest_vllm import ON_NEWEST

ANSWER_TOKENS = 24
FULL = {"layer_types": ["full_attention"] * 4}  # linear attention needs kernels that this build lacks


def write_recipes(project, heads=None, engine="torch", serve=False, prompts=4, **draft):
    """`demo` trains the heads. `seen` serves them on the very prompts that they learnt, so that much is accepted."""
    project.data(questions(0, prompts))
    shared = {
        "answers": {"regenerate": True, "temperature": 0, "max_tokens": ANSWER_TOKENS, "engine": "torch"},
        "tokens": {"max_length": 128},
        "states": {"engine": engine},
        "draft": {"type": "mtp", "heads": heads, "epochs": 80, "batch_tokens": 256, "learning_rate": 0.006} | draft,
    }
    evaluation = {"max_tokens": ANSWER_TOKENS, "concurrency": []}
    project.recipe(**shared, evaluation=evaluation | {"serve": serve})
    project.recipe("seen", **shared, evaluation=evaluation | {"prompts": "data.jsonl"})


def evaluated(project, cli):
    project.run(until="draft")
    return cli("evaluate", "seen.yaml", "--draft", project.status()["drafts"][0]["path"], "--json")


def counters_equal_the_prediction(project, cli):
    status, output, error = evaluated(project, cli)
    assert status == 0, error
    found = json.loads(output)
    assert found["served"] == found["predicted"]
    assert 0.1 < found["served"]["per_position"][-1] < 1
    print(found["served"]["steps"], found["served"]["accepted"])
    return found


def test_a_new_head_from_vllms_own_states_is_served_by_the_printed_command(project, cli):
    write_recipes(project, engine="vllm")
    found = counters_equal_the_prediction(project, cli)
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    arguments = EngineArgs.from_cli_args(parser.parse_args(shlex.split(found["command"])[1:]))
    assert arguments.hf_overrides == found["hf_overrides"] == {"num_nextn_predict_layers": 1}
    assert arguments.speculative_config["method"] == "mtp"


@pytest.mark.parametrize("name", ["mimo", "deepseek_v3", "qwen3_next"])
def test_a_fine_tuned_head(project, cli, tmp_path, monkeypatch, name):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")  # the CPU's kernel for it takes only DeepSeek's own sizes
    project.target = save_with_head(tmp_path / name, name, **(FULL if name == "qwen3_next" else {}))
    write_recipes(project)
    assert counters_equal_the_prediction(project, cli)["hf_overrides"] is None


@pytest.mark.skipif(not ON_NEWEST, reason="this release would not serve them rightly")
@pytest.mark.parametrize(("name", "heads"), [("glm4_moe", None), ("qwen3", 3)])
def test_heads_that_need_the_newest_release(project, cli, tmp_path, name, heads):
    project.target = save_with_head(tmp_path / name, name)
    write_recipes(project, heads)
    counters_equal_the_prediction(project, cli)


@pytest.mark.skipif(ON_NEWEST, reason="this release gives each step its head")
def test_a_server_that_uses_the_first_head_for_every_step_is_refused_and_collapses_later_positions(project, cli):
    write_recipes(project, heads=3, serve=None)
    with pytest.raises(UserError, match="first MTP head for every step"):
        project.run()
    assert project.count("states") == 0

    # Under KL, a head's output comes near the target's next state, and the first head can half stand in for the others.
    write_recipes(project, heads=3, prompts=24, loss="dpace", epochs=50)
    status, _, error = evaluated(project, cli)
    assert status == 1 and "Position 2 collapses" in " ".join(error.split()), error
    print(error)
