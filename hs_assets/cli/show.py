"""Rows and samples, straight from the source: they can be checked before anything is spent."""

import json
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

from rich.console import Console
from rich.text import Text

from hs_assets.cli.text import printable
from hs_assets.conversations.conversation import Account, Conversation, Unusable
from hs_assets.errors import UserError
from hs_assets.pipeline import Pipeline
from hs_assets.tokens.samples import Sampler


def show_conversations(pipeline: Pipeline, limit: int | None, as_json: bool) -> None:
    console = Console(soft_wrap=True)
    for row in islice(_conversations(pipeline), limit):
        if as_json:
            print(json.dumps({"id": row.id, "messages": row.messages} | ({"tools": row.tools} if row.tools else {})))
            continue
        console.print(Text(printable(f"── {row.id}"), "bold"))
        for message in row.messages:
            extras = {key: value for key, value in message.items() if key not in ("role", "content")}
            body = message["content"] + (f" {json.dumps(extras, ensure_ascii=False)}" if extras else "")
            console.print(Text.assemble((f"{message['role']}: ", "cyan"), printable(body)))


def show_tokens(pipeline: Pipeline, limit: int | None, as_json: bool) -> None:
    console, sampler = Console(soft_wrap=True), Sampler.load(pipeline.target, pipeline.tokens)
    marked = "{}" if console.is_terminal and not console.no_color else "⟦{}⟧"
    for sample in islice(_samples(pipeline, sampler), limit):
        if as_json:
            print(json.dumps(sample))
            continue
        ids, mask = sample["input_ids"], sample["loss_mask"]
        console.print(Text(printable(f"── {sample['id']}: {len(ids)} tokens, {sum(mask)} trained"), "bold"))
        text = Text()
        for trained, pairs in groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
            piece = printable(sampler.tokenizer.decode([token for token, _ in pairs]))
            text.append(marked.format(piece) if trained else piece, "green" if trained else "dim")
        console.print(text)


def _conversations(pipeline: Pipeline) -> Iterator[Conversation]:
    for source in pipeline.sources:
        yield from source.conversations(Account())


def _samples(pipeline: Pipeline, sampler: Sampler) -> Iterator[dict[str, Any]]:
    account = Account()
    for row in _conversations(pipeline):
        account.read += 1
        try:
            for sample in sampler.samples(row):
                yield {"id": row.id, "input_ids": sample.input_ids, "loss_mask": sample.loss_mask}
        except Unusable as problem:
            account.drop(problem.reason, f"id {row.id:.80} ({problem.detail})")
    if not account.kept:
        raise UserError(f"{pipeline.recipe.file}: no row gives a sample: {account.explain()}.")
