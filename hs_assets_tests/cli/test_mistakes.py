"""Each ordinary mistake ends with one message, before a row is read or a model loaded."""

import json
import shutil
from http.server import BaseHTTPRequestHandler

import pytest
import torch

from hs_assets.recipe.engines import ENGINES
from hs_assets.stages.worker import Worker
from hs_assets.tools import preflight
from hs_assets_tests.support.hub import serving
from hs_assets_tests.support.tiny import sums

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Like the real one, it lists a gated model's files for anyone, and answers 401 for a name that it lacks."""

    def do_GET(self):
        path, status, code, body = self.path.partition("?")[0], 200, "", {}
        if "/owner/gated" not in path:
            status, code = 401, "RepoNotFound"
        elif "/revision/v9" in path:
            status, code = 404, "RevisionNotFound"
        elif "/resolve/" in path:
            status, code = 401, "GatedRepo"
        elif "/tree/" in path:
            body = [{"type": "file", "path": "config.json", "size": 2, "oid": COMMIT}]
        else:
            body = {"id": "owner/gated", "sha": COMMIT, "gated": "manual", "siblings": [{"rfilename": "config.json"}]}
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def refusal(project, cli):
    def run(*arguments, **recipe):
        project.data(sums(0, 4))
        project.recipe(**recipe)
        status, output, error = cli(*arguments or ["run"], "demo.yaml")
        assert (status, output, len(error.splitlines()), project.count("conversations")) == (1, "", 1, 0)
        return error

    return run


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"model": "owner/gated"}, "is gated on the hub. Ask for access"),
        ({"model": "owner/gatde"}, "Check its spelling"),
        ({"model": "owner/gated", "revision": "v9"}, "no such revision"),
    ],
)
def test_a_model_that_the_hub_does_not_give(refusal, tmp_path, target, message):
    with serving(Hub, tmp_path):
        assert message in refusal(target=target)


@pytest.mark.parametrize("command", [["run"], ["run", "--trial"], ["plan"]], ids=" ".join)
def test_no_chat_template(refusal, target, tmp_path, command):
    base = shutil.copytree(target, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template*"))
    assert "target.chat_template" in refusal(*command, target={"model": str(base)})


@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has a GPU")
def test_no_gpu_for_a_large_target_unless_the_recipe_asks_for_none(refusal, project, cli, target, tmp_path):
    large = shutil.copytree(target, tmp_path / "large")
    config = json.loads((large / "config.json").read_text()) | {"hidden_size": 4096, "num_hidden_layers": 36}
    (large / "config.json").write_text(json.dumps(config))
    assert "no GPU was found" in refusal(target={"model": str(large)})
    assert cli("run", "demo.yaml", "--until", "tokens")[0] == 0
    project.recipe(target={"model": str(large)}, cluster={"gpus": 0})
    preflight.check_machine(project.pipeline(), ["states"])


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"states": {"engine": "vllm"}}, "`states.engine: vllm` needs vLLM"),
        ({"states": {"engine": "vllm", "keep": False}}, "`states.engine: vllm` needs vLLM"),
        ({"states": {"engine_args": {"quantization": "fp8"}}}, "`states.engine_args.quantization` needs vLLM"),
        ({"answers": {"regenerate": True, "engine": "vllm"}}, "`answers.engine: vllm` needs vLLM"),
        ({"evaluation": {"serve": True}}, "vLLM is not installed"),
    ],
)
@pytest.mark.skipif(ENGINES["vllm"].installed, reason="vLLM is installed")
def test_no_vllm(refusal, recipe, message):
    assert message in refusal(**recipe)


def test_finished_states_need_no_engine(project):
    project.data(sums(0, 4))
    project.recipe()
    project.capture()
    project.recipe(states={"engine": "vllm"})
    preflight.check_machine(project.pipeline(), ["tokens", "states", "draft"])
    assert not list(project.store.glob("probes/*"))


def test_an_unwritable_store(refusal, project, monkeypatch):
    monkeypatch.setenv("HS_ASSETS_STORE", str(project.folder / "data.jsonl/store"))
    assert "point HS_ASSETS_STORE elsewhere" in refusal()


@pytest.mark.parametrize("regenerate", [False, True])
def test_every_row_too_long(project, cli, monkeypatch, regenerate):
    monkeypatch.setattr(Worker, "load", lambda *_: pytest.fail("the target was loaded"))
    project.data([{"question": "word " * 100, "answer": "a"}])
    project.recipe(tokens={"max_length": 20}, answers={"regenerate": regenerate})
    status, _, error = cli("run", "demo.yaml")
    assert (status, error.count("Error: ")) == (1, 1)
    assert "Raise tokens.max_length" in error
