"""The published chat templates, each with a tiny tokenizer that has its special tokens."""

import functools
import json
import re
from datetime import date
from itertools import groupby

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from hs_assets.store.specs import TokenSpec
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets_tests.support import tiny

FOLDER = tiny.ROOT.parent / "shared/templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja")) or ["absent"]
TODAY = date(2020, 2, 3)
SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s]+[|\uff5c]>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|\]~b\]|</?think>|</?tool_call>"
)


@functools.cache
def _trained():
    return tiny.make_tokenizer().backend_tokenizer.to_str()


def tokenizer_for(template, **named):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()), chat_template=template, **named
    )
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in sorted(set(SPECIAL.findall(template)))])
    return tokenizer


@functools.cache
def published(name):
    named = json.loads((FOLDER / "tokens.json").read_text())[f"{name}.jinja"]
    return tokenizer_for((FOLDER / f"{name}.jinja").read_text(), **named)


def sampler(tokenizer, template=None, max_length=16384, stop_ids=(), **options):
    spec = TokenSpec(tokenizer="", chat_template=template, template_options=options, today=TODAY, max_length=max_length)
    return ChatTokenizer(tokenizer, spec, stop_ids)


def answers(samples):
    """For each run of trained tokens, all the tokens before it, and the run."""
    found = []
    for sample in samples:
        start = 0
        for trained, run in groupby(sample.loss_mask):
            end = start + len(list(run))
            if trained:
                found.append((sample.input_ids[:start], sample.input_ids[start:end]))
            start = end
    return found
