"""Rows and samples, straight from the source, to be checked before anything is spent. Answers come from the store."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any

from rich.console import Console
from rich.text import Text

from hs_assets.answers.chunks import read_answers
from hs_assets.cli.text import printable
from hs_assets.conversations.conversation import Account, Conversation, Unusable
from hs_assets.errors import UserError
from hs_assets.pipeline import Pipeline
from hs_assets.tokens.samples import Sampler


def show_conversations(pipeline: Pipeline, limit: int | None, as_json: bool) -> None:
    _show_rows(islice(_conversations(pipeline), limit), as_json)


def show_answers(pipeline: Pipeline, limit: int | None, as_json: bool) -> None:
    if not pipeline.recipe.answers.regenerate:
        raise UserError(f"{pipeline.recipe.file} keeps the recorded answers. Set `answers: {{regenerate: true}}`.")
    _show_rows(islice(_answered(pipeline), limit), as_json)


def _show_rows(rows: Iterable[Conversation], as_json: bool) -> None:
    console = Console(soft_wrap=True)
    for row in rows:
        if as_json:
            optional = {name: value for name in ("tools", "input_ids", "loss_mask") if (value := getattr(row, name))}
            print(json.dumps({"id": row.id, "messages": row.messages} | optional))
            continue
        console.print(Text(printable(f"── {row.id}"), "bold"))
        if row.input_ids is not None:
            console.print(f"{len(row.input_ids):,} tokens, which `show tokens` decodes")
        for message in row.messages:
            extras = {key: value for key, value in message.items() if key not in ("role", "content", "token_ids")}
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


def _answered(pipeline: Pipeline) -> Iterator[Conversation]:
    """The rows whose chunks have their answers, in the order in which they were first read."""
    chunks = [chunk for source in pipeline.sources for chunk in pipeline.chunks(source)]
    if not (done := [chunk for chunk in chunks if pipeline.artifact("answers", chunk.digest).committed()]):
        raise UserError(f"There are no answers yet. First run: hs-assets run {pipeline.recipe.file} --until answers")
    for chunk in done:
        rows, absent = read_answers(pipeline.artifact("answers", chunk.digest)), set(chunk.absent)
        yield from (row for number, row in enumerate(rows) if row and number not in absent)


def _samples(pipeline: Pipeline, sampler: Sampler) -> Iterator[dict[str, Any]]:
    account = Account()
    for row in _answered(pipeline) if pipeline.recipe.answers.regenerate else _conversations(pipeline):
        account.read += 1
        try:
            for sample in sampler.samples(row):
                yield {"id": row.id, "input_ids": sample.input_ids, "loss_mask": sample.loss_mask}
        except Unusable as problem:
            account.drop(problem.reason, f"id {row.id:.80} ({problem.detail})")
    if not account.kept:
        mend = " Set `answers: {regenerate: true}` to let the target answer." if "no answer" in account.dropped else ""
        raise UserError(f"{pipeline.recipe.file}: no row gives a sample: {account.explain()}.{mend}")
