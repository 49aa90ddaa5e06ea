"""A target that is a LoRA adapter: merged for the product's engines, and served beside its base by the printed line."""

import json
import shlex

import requests

from benchmarks.servers.vllm_server import vllm_server
from hs_assets.release.scrape import scrape
from hs_assets_tests.support import tiny
from hs_assets_tests.support.adapters import save_adapter
from hs_assets_tests.support.nights import fit, fitted_target, write_recipe
from hs_assets_tests.support.serving import ON_A_CPU, Server, flags


def fine_tune(folder, base, rows):
    """Save an adapter that learns these rows, and return peft's own answer to the last."""
    model = save_adapter(folder, base, scale=0, r=8, target_modules="all-linear")
    tokenizer = tiny.make_tokenizer()
    fit(model, tokenizer, rows)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    turns = [{"role": "user", "content": rows[-1]["question"]}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    answer = model.generate(input_ids=prompt, max_new_tokens=32, do_sample=False)[0, prompt.shape[1] :]
    return tokenizer.decode(answer, skip_special_tokens=True)


def test_the_printed_line_serves_the_draft_beside_the_adapter(project, tmp_path):
    base = fitted_target(tmp_path / "base", tiny.sums(0, 40))
    rows = flags(0, 80)
    project.target = tmp_path / "adapter"
    expected = fine_tune(project.target, base, rows)
    project.data(rows[:32])
    evaluation = {"serve": True, "concurrency": [], "max_tokens": 32}
    write_recipe(project, {"epochs": 12}, evaluation, states={"engine": "vllm"})
    project.run()
    [draft] = project.status()["drafts"]
    assert draft["served"]["length"] > 1.5

    server = Server()
    assert shlex.split(draft["command"])[:3] == ["vllm", "serve", str(base)]
    arguments = ["--max-model-len=128", "--distributed-executor-backend=uni", *ON_A_CPU]

    def ask(model):
        messages = [{"role": "user", "content": rows[-1]["question"]}]
        request = {"model": str(model), "messages": messages, "temperature": 0, "max_tokens": 32}
        reply = requests.post(f"http://127.0.0.1:{server.port}/v1/chat/completions", json=request, timeout=200)
        return reply.json()["choices"][0]["message"]["content"]

    with vllm_server(draft["command"], server.port, tmp_path / "server.log", *arguments):
        answer = ask(project.target)
        [counters], _ = scrape([server.metrics_url])
        assert ask(base) != answer
    assert answer == expected
    served = counters.counts.length
    print(f"Beside the adapter: {served:.2f}. With the merged model: {draft['served']['length']:.2f}.")
    assert served > 0.8 * draft["served"]["length"]


def test_compare_times_each_draft(project, cli, tmp_path):
    save_adapter(tmp_path / "adapter", project.target)
    project.target = tmp_path / "adapter"
    project.data(tiny.sums(0, 8))
    project.recipe(states={"engine": "torch"}, evaluation={"concurrency": [1], "samples": 2})
    project.run(until="draft")
    status, output, error = cli("compare", "demo.yaml", project.status()["drafts"][0]["path"], "--json")
    assert status == 0, error
    assert [draft["speedups"]["1"] > 0 for draft in json.loads(output)["drafts"]] == [True, True]
