from datetime import date
from itertools import groupby

import pytest

from hs_assets.conversations.conversation import Conversation, Unusable
from hs_assets.tokens.samples import Sampler, TokenSpec
from hs_assets_tests import tiny


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


def sampler(tokenizer, template=None, max_length=4096, **options):
    spec = TokenSpec(
        tokenizer="", chat_template=template, template_options=options, today=date(2020, 2, 3), max_length=max_length
    )
    return Sampler(tokenizer, spec)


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


def test_a_long_row_is_truncated_and_gets_no_end_of_turn(tokenizer):
    [whole] = sampler(tokenizer).samples(chat("Hi", "word " * 40))
    [cut] = sampler(tokenizer, max_length=30).samples(chat("Hi", "word " * 40))
    assert (cut.input_ids, cut.loss_mask) == (whole.input_ids[:30], whole.loss_mask[:30])
    assert (cut.truncated, whole.truncated) == (True, False)


def test_rows_that_give_nothing_say_why(tokenizer):
    with pytest.raises(Unusable, match=r"prompt over tokens\.max_length"):
        sampler(tokenizer, max_length=30).samples(chat("word " * 40, "a"))
    picky = "{% if messages[0].content == 'no' %}{{ raise_exception('I refuse') }}{% endif %}" + tiny.TEMPLATE
    with pytest.raises(Unusable, match=r"template error \(I refuse\)"):
        sampler(tokenizer, picky).samples(chat("no", "a"))
