"""`hs-assets show`. Rows and tokens come straight from the datasets, before any run. Answers come from the store."""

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
from hs_assets.conversations.conversation import Conversation, DropStats, InvalidRow, template_options_of
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.errors import UserError

OPTIONAL_FIELDS = ("tools", "input_ids", "loss_mask", "category")  # of a row, printed in JSON only if set
# The keys of a message that are not listed after its text.
HIDDEN_KEYS = ("role", "content", "token_ids", "prompt_token_ids", "tokenizer")


def show_conversations(pipeline: Pipeline, limit: int | None, as_json: bool) -> None:
    """Print the first rows as they are read from the datasets."""
    with _reporting_drops(as_json) as stats, closing(_conversations(pipeline, stats)) as rows:
        _show_rows(islice(rows, limit), as_json)


def show_answers(pipeline: Pipeline, limit: int | None, as_json: bool) -> None:
    """Print the first rows with the answers that the target has written."""
    if not pipeline.recipe.answers.regenerate:
        raise UserError(f"{pipeline.recipe.file} keeps the recorded answers. Set `answers: {{regenerate: true}}`.")
    with _reporting_drops(as_json) as stats:
        rows = (_with_tokenizer_id(row, pipeline.tokens.tokenization) for row in _answered_rows(pipeline, stats))
        _show_rows(islice(rows, limit), as_json)


def _with_tokenizer_id(row: Conversation, tokenization: str) -> Conversation:
    """Return the row with the tokenizer's id beside its token ids, so that another recipe can safely reuse them."""
    messages = [dict(message) for message in row.messages]
    for message in messages:
        if "token_ids" in message:
            message.setdefault("tokenizer", tokenization)
    return replace(row, messages=messages)


def _show_rows(rows: Iterable[Conversation], as_json: bool) -> None:
    console = Console(soft_wrap=True)
    for row in rows:
        if as_json:
            optional = {name: value for name in OPTIONAL_FIELDS if (value := getattr(row, name))}
            if options := template_options_of(row.messages):  # under the name by which they are read again
                optional["chat_template_kwargs"] = options
            messages = [{key: turn[key] for key in turn if key != "template_options"} for turn in row.messages]
            print(json.dumps({"id": row.id, "messages": messages} | optional))
            continue
        console.print(Text(printable(f"── {row.id}"), "bold"))
        if row.input_ids is not None:
            console.print(f"{len(row.input_ids):,} tokens, which `show tokens` decodes")
        for message in row.messages:
            extras = {key: value for key, value in message.items() if key not in HIDDEN_KEYS}
            body = message["content"] + (f" {json.dumps(extras, ensure_ascii=False)}" if extras else "")
            console.print(Text.assemble((f"{message['role']}: ", "cyan"), printable(body)))


def show_tokens(pipeline: Pipeline, limit: int | None, as_json: bool) -> None:
    """Print the first samples as they would be trained on, with the loss mask marked."""
    chat = ChatTokenizer.load(pipeline.target, pipeline.tokens)
    answered = pipeline.recipe.answers.regenerate
    if answered and not as_json and not _answered_chunks(pipeline):  # the template and the mask can still be checked
        answered = False
        print("The target has written no answers yet, so the recorded ones stand in for them.", file=sys.stderr)
    with _reporting_drops(as_json) as stats, closing(_samples(pipeline, chat, stats, answered)) as samples:
        _show_samples(islice(samples, limit), chat, as_json)


def _show_samples(samples: Iterable[dict[str, Any]], chat: ChatTokenizer, as_json: bool) -> None:
    console = Console(soft_wrap=True)
    marked = "{}" if console.is_terminal and not console.no_color else "⟦{}⟧"
    for sample in samples:
        if as_json:
            print(json.dumps(sample))
            continue
        ids = sample["input_ids"]
        mask = sample["loss_mask"]
        console.print(Text(printable(f"── {sample['id']}: {len(ids)} tokens, {sum(mask)} trained"), "bold"))
        text = Text()
        for trained, pairs in groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
            piece = printable(chat.tokenizer.decode([token for token, _ in pairs]))
            text.append(marked.format(piece) if trained else piece, "green" if trained else "dim")
        console.print(text)


@contextmanager
def _reporting_drops(as_json: bool) -> Iterator[DropStats]:
    """Yield statistics to count dropped rows in, and print them after the output."""
    stats = DropStats()
    yield stats
    out = sys.stderr if as_json else sys.stdout
    if stats.dropped:
        note = f"Dropped {stats.read - stats.kept:,} of the {stats.read:,} rows read: {stats.explain()}."
        print(printable(note), file=out)
    if stats.unread_files:
        print(stats.explain_unread(), file=out)


def _conversations(pipeline: Pipeline, stats: DropStats) -> Generator[Conversation, None, None]:
    for source in pipeline.sources:
        yield from source.conversations(stats)


def _answered_chunks(pipeline: Pipeline) -> list[Chunk]:
    chunks = (chunk for source in pipeline.sources for chunk in pipeline.chunks(source))
    return [chunk for chunk in chunks if pipeline.artifact("answers", chunk.digest).committed()]


def _answered_rows(pipeline: Pipeline, stats: DropStats) -> Generator[Conversation, None, None]:
    """Yield the rows of the chunks that have been answered, in the order in which they were first read."""
    chunks = _answered_chunks(pipeline)
    if not chunks:
        raise _no_answers_error(pipeline)
    for chunk in chunks:
        artifact = pipeline.artifact("answers", chunk.digest)
        absent = set(chunk.absent)
        drops = {drop["row"]: drop for drop in artifact.manifest().facts["drops"]}
        for number, row in enumerate(read_answers(artifact)):
            if number not in absent:
                stats.read += 1
                if row:
                    yield row
                else:
                    stats.drop(drops[number]["reason"], drops[number]["example"])


def _no_answers_error(pipeline: Pipeline) -> UserError:
    return UserError(f"There are no answers yet. First run: hs-assets run {pipeline.recipe.file} --until answers")


def _samples(
    pipeline: Pipeline, chat: ChatTokenizer, stats: DropStats, answered: bool
) -> Generator[dict[str, Any], None, None]:
    """Yield the samples of the target's answers if `answered`, and else of the datasets' rows."""
    rows = _answered_rows(pipeline, stats) if answered else _conversations(pipeline, stats)
    with closing(rows):
        for row in rows:
            try:
                for sample in chat.samples(row):
                    yield {"id": row.id, "input_ids": sample.input_ids, "loss_mask": sample.loss_mask}
            except InvalidRow as problem:
                stats.drop(problem.reason, problem.at(f"id {row.id:.80}"))
    if stats.kept:
        return
    lacks_answers = "no answer" in stats.dropped
    if lacks_answers and pipeline.recipe.answers.regenerate and not answered:
        raise _no_answers_error(pipeline)
    fix = " Set `answers: {regenerate: true}` to let the target answer." if lacks_answers else ""
    raise UserError(f"{pipeline.recipe.file}: no row gives a sample: {stats.explain()}.{fix}")
