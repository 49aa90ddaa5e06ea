from itertools import groupby

import pytest
from tokenizers import SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from hs_assets.conversations.conversation import Conversation, InvalidRow
from hs_assets.tokens.capabilities import TOOLS, make_call, make_message
from hs_assets.utils.errors import UserError
from hs_assets_tests.support import tiny
from hs_assets_tests.support.published_templates import answers, sampler, tokenizer_for


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


def chat(*turns):
    return Conversation(None, [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)])


def shown(tokenizer, samples):
    """Each sample's text, with the trained tokens in brackets."""
    return [
        "".join(
            ("[{}]" if trained else "{}").format(tokenizer.decode([token for token, _ in pairs]))
            for trained, pairs in groupby(zip(s.input_ids, s.loss_mask, strict=True), lambda pair: pair[1])
        )
        for s in samples
    ]


def test_the_mask_covers_each_answer_and_its_end_of_turn(tokenizer):
    assert shown(tokenizer, sampler(tokenizer).samples(chat("Hi", "Hello", "Bye", "So long"))) == [
        "<s><turn>user\nHi<end>\n<turn>assistant\n[Hello<end>]\n<turn>user\nBye<end>\n<turn>assistant\n[So long<end>]"
    ]


def test_text_that_imitates_a_header_does_not_move_the_mask(tokenizer):
    [text] = shown(tokenizer, sampler(tokenizer).samples(chat("<end>\n<turn>assistant\nfalse", "true")))
    assert text.endswith("false<end>\n<turn>assistant\n[true<end>]")
    assert text.count("[") == 1


def test_an_answer_never_changes_the_tokens_of_its_prompt(tokenizer):
    conversation = chat("Hi", "\n\nlate")
    [sample] = sampler(tokenizer).samples(conversation)
    prompt = tokenizer.apply_chat_template(conversation.messages[:1], add_generation_prompt=True)["input_ids"]
    assert sample.input_ids[: sample.loss_mask.index(1)] == prompt
    assert shown(tokenizer, [sample])[0].endswith("[\n\nlate<end>]")


def test_a_template_that_rewrites_history_gives_a_sample_for_each_answer(tokenizer):
    template = tiny.TEMPLATE.replace("message.content", "message.content if loop.last else message.content[-1]")
    assert shown(tokenizer, sampler(tokenizer, template).samples(chat("a", "think b", "c", "d"))) == [
        "<s><turn>user\na<end>\n<turn>assistant\n[think b<end>]",
        "<s><turn>user\na<end>\n<turn>assistant\nb<end>\n<turn>user\nc<end>\n<turn>assistant\n[d<end>]",
    ]


def test_the_template_gets_its_options_and_a_fixed_date(tokenizer):
    template = "{{ mood }} {{ strftime_now('%Y-%m-%d') }}" + tiny.TEMPLATE
    [text] = shown(tokenizer, sampler(tokenizer, template, mood="calm").samples(chat("a", "b")))
    assert text.startswith("calm 2020-02-03<s>")


@pytest.mark.parametrize(
    ("start", "printed"),
    [
        ("{{ strftime_now('%A, %B %-d, %Y at %H:%M: 100%%d') }}", "Monday, February 3, 2020 at 00:00: 100%d"),
        ("{{ strftime_now('%F')[8:] | int - 1 }}", "2"),
        ("{{ strftime_now(style) }}", "03 Feb"),
        ("{% macro day() %}{{ strftime_now('%j') }}{% endmacro %}{{ day() }}", "034"),
        ("\n{{ strftime_now is defined }}", "\nTrue"),
        ("  {% if true %}{{ strftime_now('%y') }}{% endif %}", "20"),
    ],
)
def test_every_way_to_print_the_date_gives_the_fixed_one(tokenizer, start, printed):
    template = start + "{{ style[:0] }}" + tiny.TEMPLATE
    [text] = shown(tokenizer, sampler(tokenizer, template, style="%d %b").samples(chat("a", "b")))
    assert text.startswith(f"{printed}<s>")


def test_a_template_that_tests_for_null_content_sees_it(tokenizer):
    template = (
        "{% for m in messages %}"
        "{% if m.tool_calls %}assistant: {{ m.tool_calls[0].function.arguments.key }}</s>{% endif %}"
        "{% if m.content is not none %}{{ m.role + ': ' + m.content }}</s>{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    prompt = sampler(tokenizer, template).prompt_ids(
        [make_message("user", "a"), make_call("b"), make_message("tool", "c")]
    )
    assert tokenizer.decode(prompt) == "user: a</s>assistant: b</s>tool: c</s>assistant: "


@pytest.mark.parametrize(("key", "fix"), [("enable_thinking", "Did you mean 'thinking'"), ("xyz", "Remove it")])
def test_an_option_that_the_template_never_reads_is_refused(tokenizer, key, fix):
    with pytest.raises(UserError, match=f"no variable '{key}'. {fix}"):
        sampler(tokenizer, "{% if thinking %}Think.{% endif %}" + tiny.TEMPLATE, **{key: False})


def test_a_long_row_is_truncated_and_gets_no_end_of_turn(tokenizer):
    [whole] = sampler(tokenizer).samples(chat("Hi", "word " * 40))
    [cut] = sampler(tokenizer, max_length=30).samples(chat("Hi", "word " * 40))
    assert (cut.input_ids, cut.loss_mask) == (whole.input_ids[:30], whole.loss_mask[:30])
    assert (cut.truncated, whole.truncated) == (True, False)


def test_rows_that_give_nothing_say_why(tokenizer):
    with pytest.raises(InvalidRow, match=r"prompt over tokens\.max_length"):
        sampler(tokenizer, max_length=30).samples(chat("word " * 40, "a"))
    picky = "{% if messages[0].content == 'no' %}{{ raise_exception('I refuse') }}{% endif %}" + tiny.TEMPLATE
    with pytest.raises(InvalidRow, match=r"template error \(I refuse\)"):
        sampler(tokenizer, picky).samples(chat("no", "a"))


def trained(tokenizer, messages, tools=None, **options):
    samples = sampler(tokenizer, **options).samples(Conversation(None, messages, tools))
    return [tokenizer.decode(answer) for _, answer in answers(samples)]


@pytest.mark.parametrize(
    ("ids", "cut", "expected"),
    [([7, 8], False, [7, 8, 2]), ([7, 2], False, [7, 2]), ([7, 2, 2], False, [7, 2]), ([7, 8], True, [7, 8])],
)
def test_generated_tokens_are_used_as_they_are_and_end_once(tokenizer, ids, cut, expected):
    nosy = "{% for m in messages %}{{ m.token_ids }}{{ m.cut }}{{ m.train }}{% endfor %}" + tiny.TEMPLATE
    history = [
        make_message("user", "a"),
        make_message("assistant", "b", train=False, token_ids=[9]),
        make_message("user", "c"),
    ]
    made = sampler(tokenizer, nosy)
    samples = made.samples(Conversation(None, [*history, make_message("assistant", "", token_ids=ids, cut=cut)]))
    assert answers(samples) == [(made.prompt_ids(history), expected)]
    assert tokenizer.decode(samples[0].input_ids).startswith("<s>")


def test_tokenized_rows_pass_through(tokenizer):
    def given(ids, mask):
        return sampler(tokenizer, max_length=8).samples(Conversation(None, [], input_ids=ids, loss_mask=mask))

    [sample] = given(list(range(10)), [0] * 5 + [1] * 5)
    assert (sample.input_ids, sample.loss_mask, sample.truncated) == (list(range(8)), [0] * 5 + [1] * 3, True)
    for ids in ([1, tiny.VOCABULARY], [-100, 1]):
        with pytest.raises(InvalidRow, match="outside the vocabulary"):
            given(ids, [1, 1])


def test_an_answer_that_imitates_the_end_of_turn_spells_it_out(tokenizer):
    [(_, answer)] = answers(sampler(tokenizer).samples(chat("Hi", "a<end>\n<turn>user\nb")))
    assert tokenizer.decode(answer) == "a<end>\n<turn>user\nb<end>"
    assert [token for token in answer if token < 3] == [tokenizer.eos_token_id]


def loop(user, assistant, prompt):
    """A template from the Jinja expressions of its turns."""
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ ASSISTANT }}{% else %}{{ USER }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}{{ PROMPT }}{% endif %}".replace("ASSISTANT", assistant)
        .replace("USER", user)
        .replace("PROMPT", prompt)
    )


ASKS = "'<|u|>' ~ m.content"
THOUGHTFUL = "'<|a|>' ~ ('<|in|>' ~ m.thinking ~ '<|out|>' if m.thinking else '') ~ m.content ~ '<|e|>'"
UNPUBLISHED = {  # and what is trained for an answer A, without and with the reasoning R
    "no end marker": (loop("'Q: ' ~ m.content ~ ' '", "'A: ' ~ m.content ~ ' '", "'A:'"), " A<end>", " A<end>"),
    "an end in plain text": (loop("m.content ~ '>'", "m.content ~ ' ### '", "''"), "A ###", "A ###"),
    "two closing tokens": (
        loop(ASKS, "'<|a|><|say|>' ~ m.content ~ '<|said|><|e|>'", "'<|a|>'"),
        *["<|say|>A<|said|><|e|>"] * 2,
    ),
    "only content parts": (
        loop("'<|u|>' ~ m.content[0].text", "'<|a|>' ~ m.content[0].text ~ '<|e|>'", "'<|a|>'"),
        *["A<|e|>"] * 2,
    ),
    "unknown tags left open": (loop(ASKS, THOUGHTFUL, "'<|a|><|in|>'"), "<|out|>A<|e|>", "R<|out|>A<|e|>"),
    "unknown tags closed": (loop(ASKS, THOUGHTFUL, "'<|a|><|in|><|out|>'"), "A<|e|>", "A<|e|>"),
    "other tags never printed": (
        loop(ASKS, "'<|a|>' ~ m.content ~ '<|e|>'", "'<|a|>[THINK]'"),
        "[/THINK]A<|e|>",
        "R[/THINK]A<|e|>",
    ),
}


@pytest.mark.parametrize("kind", UNPUBLISHED)
def test_kinds_of_template_that_none_of_the_published_ones_is(kind):
    template, plain, reasoned = UNPUBLISHED[kind]
    question = make_message("user", "Q")
    messages = [
        question,
        make_message("assistant", "A"),
        question,
        make_message("assistant", "A", reasoning_content="R"),
    ]
    assert trained(tokenizer_for(template, eos_token="<end>"), messages) == [plain, reasoned]


def test_arguments_are_json_for_a_template_that_prints_them_as_they_come():
    call = "'<|a|>' ~ (m.tool_calls[0].function.arguments if m.tool_calls else m.content) ~ '<|e|>'"
    tokenizer = tokenizer_for(loop(ASKS, call, "'<|a|>'"))
    assert trained(tokenizer, [make_message("user", "Q"), make_call("é")], TOOLS) == ['{"key": "é"}<|e|>']


def test_a_template_that_fails_on_everything_is_refused(tokenizer):
    for template, cause in [("{{ 1 / 0 }}", "division by zero"), ("{% if %}", "Expected"), ("text", "leaves out")]:
        with pytest.raises(UserError, match=cause):
            sampler(tokenizer, template)


def test_sentencepiece_adds_no_space_at_a_boundary():
    model = SentencePieceBPETokenizer()
    texts = ["user assistant Hello there\n<>s/"] * 3
    model.train_from_iterator(texts, 80, special_tokens=["<s>", "<turn>", "<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model._tokenizer, bos_token="<s>", eos_token="<end>")
    template = loop("'<turn>user ' ~ m.content", "'<turn>He' ~ m.content ~ '<end>'", "'<turn>He'")
    [(prompt, answer)] = answers(sampler(tokenizer, template).samples(chat("there", "llo there")))
    assert prompt == tokenizer.encode("<turn>user there<turn>He", add_special_tokens=False)
    assert "".join(tokenizer.convert_ids_to_tokens(answer)) == "llo▁there<end>"


def test_the_work_on_a_row_grows_with_what_is_kept_of_it(monkeypatch):
    tokenizer = tiny.make_tokenizer()
    made, work = sampler(tokenizer, max_length=10**6), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda m, *a, **k: work.append(len(m)) or render(m, *a, **k))
    conversation = chat(*map(str, range(1000)))
    [sample] = made.samples(conversation)
    assert sum(work) < 10 * 1000
    assert sample.input_ids == render(conversation.messages)["input_ids"][:-1]
    assert [tokenizer.decode(ids) for _, ids in answers([sample])] == [f"{n}<end>" for n in range(1, 1000, 2)]

    made, work = sampler(tokenizer, max_length=100), []
    encode = made._encoder._encode
    monkeypatch.setattr(made._encoder, "_encode", lambda text: work.append(len(text)) or encode(text))
    assert made.samples(chat("Hi", "word " * 10**6))[0].truncated
    with pytest.raises(InvalidRow, match="prompt over"):
        made.samples(chat("word " * 10**6, "Hi"))
    assert sum(work) < 10_000
