"""`hs-assets evaluate` without vLLM: transformers generates, and there is only the prediction."""

import json

from hs_assets_tests.support.fitted import altered, write_recipes


def test_anyones_draft_is_scored_and_planted_faults_are_named(project, cli, tmp_path):
    write_recipes(project, "torch", serve=False)
    project.run(until="draft")
    folder = project.status()["drafts"][0]["path"]

    def evaluate(name, **changes):
        return cli("evaluate", "seen.yaml", "--json", "--draft", altered(folder, tmp_path / name, **changes))

    status, output, _ = evaluate("speculators", speculators=True)
    found = json.loads(output)
    assert (status, found["served"], found["problems"]) == (0, None, [])
    assert found["command"].startswith("vllm serve ")
    assert found["predicted"]["length"] > 1.3
    assert {name: metrics["prompts"] for name, metrics in found["predicted"]["categories"].items()} == {
        "even": 8,
        "odd": 8,
    }
    assert project.status("seen")["drafts"] == []

    answered = [("user", "One?"), ("assistant", "Yes."), ("user", "Two?")]
    rows = [
        {"turns": ["First?", "Second?"]},
        {"messages": [{"role": role, "content": text} for role, text in answered]},
    ]
    too_long = [{"turns": ["Why? " * 2000]}, {"turns": ["Short?", "Why? " * 2000]}]
    project.data([*rows, {"turns": ["Alone?"]}, *too_long], "turns.jsonl")
    project.recipe("turns", evaluation={"prompts": "turns.jsonl", "max_tokens": 8, "temperature": 0.5, "serve": False})
    _, output, log = cli("evaluate", "turns.yaml", "--json", "--draft", folder)
    assert "Skipped 1 of the first turns" in log and "Skipped 1 of the later turns" in log
    found = json.loads(output)
    figures = found["predicted"]
    assert "temperature 0.5" in found["measured_on"]
    assert (figures["prompts"], figures["later_turns"]["prompts"]) == (4, 2)
    assert [(group["from"], group["prompts"]) for group in figures["context_lengths"]] == [(0, 6)]

    status, _, error = evaluate("no-d2t", without="d2t")
    assert status == 1 and "lacks the tensor d2t" in error
    status, _, error = evaluate("rope", theta=1e6)
    assert status == 1 and "RoPE setting looks wrong" in error and "'rope_theta': 10000.0}. Write" in error
    assert "is not a folder" in cli("evaluate", "seen.yaml", "--draft", "gone")[2]
