"""Rows and samples, straight from the source, to be checked before anything is spent. Answers come from the store."""

import json
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from rich.console import Console
from rich.text import Text

from hs_assets.answers.regenerate import read_answers
from hs_assets.cli.text import printable
from hs_assets.conversations.catalog import Chunk
from hs_assets.conversations.conversation import Conversation, DropStats, InvalidRow
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.errors import UserError

OPTIONAL = ("tools", "input_ids", "loss_mask", "category")  # of a row in JSON
NOT_EXTRAS = ("role", "content", "token_ids", "tokenizer")  # of a message on the screen


def show_conversations(pipeline: Pipeline, limit: int | None, as_json: bool) -> None:
    with _with_drops(as_json) as account, closing(_conversations(pipeline, account)) as rows:
        _show_rows(islice(rows, limit), as_json)


def show_answers(pipeline: Pipeline, limit: int | None, as_json: bool) -> None:
    if not pipeline.recipe.answers.regenerate:
        raise UserError(f"{pipeline.recipe.file} keeps the recorded answers. Set `answers: {{regenerate: true}}`.")
    with _with_drops(as_json) as account:
        rows = (_naming_the_tokenizer(row, pipeline.tokens.tokenization) for row in _answered(pipeline, account))
        _show_rows(islice(rows, limit), as_json)


def _naming_the_tokenizer(row: Conversation, tokenization: str) -> Conversation:
    """Return the row with a note beside its token ids, by which a recipe that reads them knows that they are its."""
    messages = [dict(message) for message in row.messages]
    for message in messages:
        if "token_ids" in message:
            message.setdefault("tokenizer", tokenization)
    return replace(row, messages=messages)


def _show_rows(rows: Iterable[Conversation], as_json: bool) -> None:
    console = Console(soft_wrap=True)
    for row in rows:
        if as_json:
            optional = {name: value for name in OPTIONAL if (value := getattr(row, name))}
            print(json.dumps({"id": row.id, "messages": row.messages} | optional))
            continue
        console.print(Text(printable(f"── {row.id}"), "bold"))
        if row.input_ids is not None:
            console.print(f"{len(row.input_ids):,} tokens, which `show tokens` decodes")
        for message in row.messages:
            extras = {key: value for key, value in message.items() if key not in NOT_EXTRAS}
            body = message["content"] + (f" {json.dumps(extras, ensure_ascii=False)}" if extras else "")
            console.print(Text.assemble((f"{message['role']}: ", "cyan"), printable(body)))


def show_tokens(pipeline: Pipeline, limit: int | None, as_json: bool) -> None:
    sampler, answered = ChatTokenizer.load(pipeline.target, pipeline.tokens), pipeline.recipe.answers.regenerate
    if answered and not as_json and not _answered_chunks(pipeline):  # the template and the mask can still be checked
        answered = False
        print("The target has written no answers yet, so the recorded ones stand in for them.", file=sys.stderr)
    with _with_drops(as_json) as account, closing(_samples(pipeline, sampler, account, answered)) as samples:
        _show_samples(islice(samples, limit), sampler, as_json)


def _show_samples(samples: Iterable[dict[str, Any]], sampler: ChatTokenizer, as_json: bool) -> None:
    console = Console(soft_wrap=True)
    marked = "{}" if console.is_terminal and not console.no_color else "⟦{}⟧"
    for sample in samples:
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


@contextmanager
def _with_drops(as_json: bool) -> Iterator[DropStats]:
    """Ends the output with the rows that were passed over on the way."""
    yield (account := DropStats())
    out = sys.stderr if as_json else sys.stdout
    if account.dropped:
        note = f"Dropped {account.read - account.kept:,} of the {account.read:,} rows read: {account.explain()}."
        print(printable(note), file=out)
    if account.unread_files:
        print(account.explain_unread(), file=out)


def _conversations(pipeline: Pipeline, account: DropStats) -> Generator[Conversation, None, None]:
    for source in pipeline.sources:
        yield from source.conversations(account)


def _answered_chunks(pipeline: Pipeline) -> list[Chunk]:
    chunks = (chunk for source in pipeline.sources for chunk in pipeline.chunks(source))
    return [chunk for chunk in chunks if pipeline.artifact("answers", chunk.digest).committed()]


def _answered(pipeline: Pipeline, account: DropStats) -> Generator[Conversation, None, None]:
    """The rows whose chunks have their answers, in the order in which they were first read."""
    if not (done := _answered_chunks(pipeline)):
        raise _unanswered(pipeline)
    for chunk in done:
        artifact, absent = pipeline.artifact("answers", chunk.digest), set(chunk.absent)
        drops = {drop["row"]: drop for drop in artifact.manifest().facts["drops"]}
        for number, row in enumerate(read_answers(artifact)):
            if number not in absent:
                account.read += 1
                if row:
                    yield row
                else:
                    account.drop(drops[number]["reason"], drops[number]["example"])


def _unanswered(pipeline: Pipeline) -> UserError:
    return UserError(f"There are no answers yet. First run: hs-assets run {pipeline.recipe.file} --until answers")


def _samples(
    pipeline: Pipeline, sampler: ChatTokenizer, account: DropStats, answered: bool
) -> Generator[dict[str, Any], None, None]:
    with closing((_answered if answered else _conversations)(pipeline, account)) as rows:
        for row in rows:
            try:
                for sample in sampler.samples(row):
                    yield {"id": row.id, "input_ids": sample.input_ids, "loss_mask": sample.loss_mask}
            except InvalidRow as problem:
                account.drop(problem.reason, problem.at(f"id {row.id:.80}"))
    if not account.kept and pipeline.recipe.answers.regenerate and not answered and "no answer" in account.dropped:
        raise _unanswered(pipeline)
    if not account.kept:
        mend = " Set `answers: {regenerate: true}` to let the target answer." if "no answer" in account.dropped else ""
        raise UserError(f"{pipeline.recipe.file}: no row gives a sample: {account.explain()}.{mend}")
