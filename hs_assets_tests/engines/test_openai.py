"""The client against a scripted chat server. hs_assets_tests/vllm/ tries it against `vllm serve`."""

import threading
import time
from collections import Counter
from copy import deepcopy

import pytest

from hs_assets.engines import openai
from hs_assets.engines.chat_messages import chat_messages
from hs_assets.engines.generation import GenerationRequest, generate
from hs_assets.recipe.data import AnswerSettings, TargetSettings
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.chat_server import chat, choice, echo, recipe
from hs_assets_tests.support.endpoint import answered, endpoint, questions
from hs_assets_tests.support.turns import CALL, TEMPLATE, say

KEY = "test-key-4f1d"


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(openai, "FIRST_PAUSE", 0.002)
    monkeypatch.setenv(openai.KEY_VARIABLE, KEY)


def test_passing_faults_lose_nothing_and_concurrency_is_bounded(project):
    faults = [(429, {}, {"Retry-After": "0"}), (500, {}), None, (200, b"<html>"), choice("abort", content="half")]
    tries, lock, flying = Counter(), threading.Lock(), [0, 0]

    def respond(body, headers):
        with lock:
            tries[body["seed"]] += 1
            flying[:] = flying[0] + 1, max(flying[1], flying[0] + 1)
        time.sleep(0.003)
        with lock:
            flying[0] -= 1
        return [*faults, echo(body)][tries[body["seed"]] - 1]

    project.data(questions(0, 10))
    with chat(project, respond) as url:
        recipe(project, url, concurrency=3)
        project.tokenize()
    assert [answer["content"] for _, answer in answered(project).values()] == [
        f"You said: {row['messages'][0]['content']}" for row in questions(0, 10)
    ]
    assert 1 < flying[1] <= 3


def test_a_server_that_dies_is_not_asked_again_for_a_finished_row(project):
    asked, limit = [], [11]

    def respond(body, headers):
        if len(asked) < limit[0]:
            asked.append(body["seed"])
            return echo(body)

    project.data(questions(0, 20))
    with chat(project, respond) as url:
        recipe(project, url, wait_seconds=0.3, concurrency=1)
        with pytest.raises(UserError, match=r"Gave up.*did not answer"):
            project.tokenize()
        assert len(answered(project)) == 8
        limit[0] = 99
        project.tokenize()
    assert len(asked) == len(set(asked)) == len(answered(project)) == 20
    assert not list(project.store.rglob("saved"))


def test_it_waits_for_a_server_that_is_starting(project):
    replies = iter([None, (503, {}), (404, {}), choice(content="Up.")])
    project.data(questions(0, 1))
    with endpoint(lambda *_: next(replies)) as url:
        recipe(project, url.removesuffix("/v1"))
        project.tokenize()
    assert answered(project)["q0"][1]["content"] == "Up."


def test_tools_reasoning_options_and_length_stops_cross_the_wire(project):
    call = {"id": "abc", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "Let me.", "tool_calls": [call]},
        {"role": "tool", "content": "41", "tool_call_id": "abc"},
    ]
    tools, bodies = [{"type": "function", "function": {"name": "add"}}], []
    replies = iter(
        [choice("tool_calls", content="On it.", tool_calls=[call]), choice("length", content="4", reasoning="So")]
    )
    project.data([{"id": "t", "messages": messages, "tools": tools}])
    with chat(project, lambda body, _: bodies.append(body) or next(replies)) as url:
        (project.folder / "tools.jinja").write_text(TEMPLATE + "{% if enable_thinking %}{% endif %}")
        recipe(project, url, {"chat_template": "tools.jinja", "template_options": {"enable_thinking": True}})
        project.tokenize()
    assert (bodies[1]["messages"], bodies[1]["tools"]) == (messages, tools)
    assert (bodies[1]["model"], bodies[1]["chat_template_kwargs"]) == (project.target.name, {"enable_thinking": True})
    assert answered(project)["t"][3] == {"role": "assistant", "content": "4", "reasoning_content": "So", "cut": True}
    assert project.status()["rows"]["answers_cut"] == 1


@pytest.mark.parametrize("other", [None, ""])
def test_reasoning_is_kept_beside_an_empty_field_of_the_other_name(project, other):
    replies = iter([{"reasoning": other, "reasoning_content": "So"}, {"reasoning": "So", "reasoning_content": other}])
    project.data(questions(0, 2))
    with chat(project, lambda *_: choice(content="4", **next(replies))) as url:
        recipe(project, url, concurrency=1)
        project.tokenize()
    assert [answer["reasoning_content"] for _, answer in answered(project).values()] == ["So", "So"]


@pytest.mark.parametrize(
    ("calls", "results", "answered_calls"),
    [
        ([None, None], [None, None], [0, 1]),
        (["a", "b"], [None, None], [0, 1]),
        ([None, None], ["a", "b"], [0, 1]),
        (["a", "b", None], ["b", None, None], [1, 0, 2]),
        ([None, None], [None], [0]),
    ],
)
def test_each_of_several_tool_results_answers_its_own_call(calls, results, answered_calls):
    turn = [
        say("assistant", tool_calls=[CALL | ({"id": name} if name else {}) for name in calls]),
        *(say("tool", "41", **({"tool_call_id": name} if name else {})) for name in results),
    ]
    history = [say("user", "Add."), *turn]
    before = deepcopy(history)
    _, asked, *sent = chat_messages(history)
    ids = [call["id"] for call in asked["tool_calls"]]
    assert [ids.index(result["tool_call_id"]) for result in sent] == answered_calls
    assert (len(set(ids)), history) == (len(calls), before)


@pytest.mark.parametrize(
    ("reply", "settings", "message"),
    [
        ((400, {"error": "too long"}), {}, "answered 400.*too long.*row 'q0'"),
        ((307, {}, {"Location": "/elsewhere"}), {}, "answered 307"),
        ((200, choice(content="a")[1] | {"prompt_token_ids": [1]}), {}, "other tokens than the recipe's chat template"),
        (choice(content="a"), {"model": "third"}, "does not serve third, but other"),
    ],
)
def test_what_waiting_cannot_mend_stops_at_once_and_commits_nothing(project, reply, settings, message):
    project.data(questions(0, 1))
    with chat(project, lambda *_: reply) as url:
        recipe(project, url, **settings)
        with pytest.raises(UserError, match=message):
            project.tokenize()
    assert project.count("answers") == 0


def test_the_key_is_sent_but_never_shown_or_stored(project, cli):
    project.data(questions(0, 1))
    with chat(project, lambda _, headers: (401, {"error": f"bad {headers['Authorization']}"})) as url:
        recipe(project, url)
        status, output, error = cli("run", "demo.yaml")
    assert status == 1 and "bad Bearer [key]" in error and openai.KEY_VARIABLE in error
    recipe(project, f"http://user:{KEY}@127.0.0.1:1/v1")
    error += cli("run", "demo.yaml")[2]
    assert "no password" in error and KEY not in output + error
    assert not [
        file for file in project.store.parent.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()
    ]


def strict_server(refused, bodies, names_the_field=True):
    """A chat server that refuses these fields, one at a time, and lists its models without an object around them."""

    def respond(path, headers, body):
        if not body:
            return 200, [{"id": "served"}]
        bodies.append(body)
        for field in set(body).union(*body["messages"]) & refused:
            instead = " Use 'max_completion_tokens'." if field == "max_tokens" else ""
            return 400, {"error": f"Unknown argument: '{field}'.{instead}" if names_the_field else "Bad request"}
        return choice(content="4", reasoning_content="So") if "Long" not in str(body) else (400, {"error": "too long"})

    return endpoint(respond)


def client(url, template_options=None, **settings):
    target = TargetSettings(model="served", template_options=template_options or {})
    engine = openai.OpenAIEngine(AnswerSettings(url=url, wait_seconds=1, **settings), target)
    engine.connect()

    def ask(*history):
        [(_, reply)] = generate(engine, [GenerationRequest([5, 6], 9, [2], history=list(history))], 1)
        return reply

    return ask


@pytest.mark.parametrize(
    ("refused", "names_the_field", "kept"),
    [
        ({"return_token_ids"}, True, {"seed", "max_tokens", "reasoning_content"}),
        ({"return_token_ids"}, False, {"seed", "max_tokens", "reasoning_content"}),
        ({"seed", "max_tokens"}, True, {"return_token_ids", "max_completion_tokens"}),
        ({"reasoning_content"}, True, {"return_token_ids", "seed", "reasoning"}),
        ({"return_token_ids", "reasoning_content", "reasoning"}, True, {"seed", "max_tokens"}),
    ],
)
def test_a_strict_server_gets_the_fields_that_it_knows(refused, names_the_field, kept):
    bodies = []
    history = [say("user", "Add."), say("assistant", "2", reasoning_content="Hm"), say("user", "Again.")]
    with strict_server(refused, bodies, names_the_field) as url:
        ask = client(url)
        assert ask(*history).message["content"] == ask(*history).message["content"] == "4"
    assert len(bodies) == len(refused) + 2
    assert kept <= set(bodies[-1]).union(*bodies[-1]["messages"])


def test_a_refusal_for_another_reason_costs_later_requests_no_field():
    bodies = []
    with strict_server({"return_token_ids"}, bodies) as url:
        ask = client(url)
        with pytest.raises(UserError, match="too long"):
            ask(say("user", "Long."))
        ask(say("user", "Add."))
    assert "seed" in bodies[-1]


def test_template_options_are_never_given_up_and_a_rows_own_win():
    bodies = []
    with strict_server({"chat_template_kwargs"}, bodies) as url, pytest.raises(UserError, match="api: completions"):
        client(url, {"a": 1, "b": 1})(say("user", "Add.", template_options={"b": 2}))
    assert all(body["chat_template_kwargs"] == {"a": 1, "b": 2} for body in bodies)


@pytest.mark.parametrize("api", ["auto", "chat"])
def test_sglangs_token_ids_are_kept_and_its_prompt_is_checked(api):
    prompts = iter([[5, 6], [5, 7]])

    def respond(path, headers, body):
        if not body:
            return 200, {"data": [{"id": "served", "owned_by": "sglang"}]}
        assert ("chat" in path) == (api == "chat")
        answer = (
            {"response_token_ids": [8, 2], "message": {"content": "4"}} if "chat" in path else {"token_ids": [8, 2]}
        )
        return 200, {"choices": [{"finish_reason": "stop", "prompt_token_ids": next(prompts), **answer}]}

    with endpoint(respond) as url:
        ask = client(url, api=api)
        assert ask(say("user", "Add.")).token_ids == [8, 2]
        with pytest.raises(UserError, match="other tokens"):
            ask(say("user", "Add."))
