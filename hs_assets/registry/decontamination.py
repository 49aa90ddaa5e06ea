"""Find the training rows that repeat an evaluation prompt, whether either side is text or tokens."""

from collections.abc import Callable, Iterable
from itertools import groupby

from hs_assets.conversations.chunks import conversations_artifact, read_conversations
from hs_assets.conversations.conversation import Conversation
from hs_assets.conversations.synthesized import opening_of
from hs_assets.registry.eval_prompts import Prompts
from hs_assets.registry.refresh import rows_seen_by
from hs_assets.registry.versions import DraftSpec
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.specs import TokenSpec
from hs_assets.store.store import Record, Store
from hs_assets.target.pin import Target
from hs_assets.tokens.tokenizer import ChatTokenizer

PROBE = "a question to find the turn by"
MAX_ID_CHARACTERS = 80

Templating = Callable[[], tuple[Target, TokenSpec]]


class ContaminatedRows(Record):
    """The rows of one chunk that repeat one of a set of evaluation prompts."""

    ids: dict[int, str]  # by row number
    template: str | None  # the fingerprint of the token spec that decoded tokens, if either side had any
    has_placeholders: bool = False  # if so, the prompts to check are in the chunk's answers


def find_contaminated_rows(
    prompts: Prompts, store: Store, digest: str, answers: str | None, templating: Templating | None
) -> dict[int, str]:
    """Return the ids, by row number, of a chunk's rows in which a user says what an evaluation prompt says.

    Letter case and spacing are ignored. The result is recorded.
    Synthesized prompts are read from the answers that have the fingerprint `answers`, once those are stored.
    `templating` is called only if there are tokens. Without it, no rows are read, and only what is recorded is found.
    """
    _, ids = _find(prompts, store, digest, answers, templating)
    return ids


def unseen_prompts(
    prompts: Prompts, store: Store, specs: Iterable[DraftSpec], templating: Templating
) -> list[Conversation]:
    """Return the evaluation prompts that none of these drafts was trained on."""
    turns = _UserTurns(templating)
    trained: set[str] = set()
    for spec in specs:
        for digest, mask in rows_seen_by(spec.draft(store)).items():
            chunk, ids = _find(prompts, store, digest, spec.tokens.answers, templating)
            if (seen := {number for number in ids if mask >> number & 1}) and chunk.committed():
                rows = (row for number, row in enumerate(read_conversations(chunk)) if number in seen)
                trained.update(turn for row in rows for turn in turns.of(row))
    return [row for row in prompts.rows if trained.isdisjoint(turns.questions([row]))]


def _find(
    prompts: Prompts, store: Store, digest: str, answers: str | None, templating: Templating | None
) -> tuple[Artifact, dict[int, str]]:
    """Return the artifact that holds a chunk's prompts, and what `find_contaminated_rows` returns."""
    chunk = conversations_artifact(store, digest)
    found = _check(prompts, chunk, digest, templating)
    if found and found.has_placeholders and answers:
        chunk = Artifact(store, paths.chunk("answers", answers, digest))
        found = _check(prompts, chunk, fingerprint(answers, digest), templating)
    return chunk, found.ids if found else {}


def _check(prompts: Prompts, chunk: Artifact, name: str, templating: Templating | None) -> ContaminatedRows | None:
    """Return the record of this name, after making it from the chunk's rows if it is due and they can be read."""
    path = paths.contamination(prompts.digest, name)
    recorded = chunk.store.read(path, ContaminatedRows)
    if not templating or (recorded and (not recorded.template or recorded.template == templating()[1].fingerprint)):
        return recorded
    if not chunk.committed():
        return recorded
    turns = _UserTurns(templating)
    questions = turns.questions(prompts.rows)
    ids = {}
    has_placeholders = False
    for number, row in enumerate(read_conversations(chunk)):
        has_placeholders |= opening_of(row) is not None
        if not questions.isdisjoint(turns.of(row)):
            ids[number] = row.id[:MAX_ID_CHARACTERS]
    record = ContaminatedRows(ids=ids, template=turns.template, has_placeholders=has_placeholders)
    chunk.store.replace(path, record)
    return record


class _UserTurns:
    """Gives the normalized text of what users say. It loads the tokenizer only for a row that came as tokens."""

    def __init__(self, templating: Templating) -> None:
        self._templating = templating
        self._reader: TurnReader | None = None

    @property
    def template(self) -> str | None:
        """The fingerprint of the token spec with which it has decoded tokens, if it has."""
        return self._reader.template if self._reader else None

    def of(self, row: Conversation) -> list[str]:
        """Return a row's user turns."""
        if row.input_ids is None:
            return [_normalized(message["content"]) for message in row.messages if message["role"] == "user"]
        self._reader = self._reader or TurnReader.of(*self._templating())
        return self._reader.turns(row.input_ids)

    def questions(self, prompts: Iterable[Conversation]) -> set[str]:
        """Return the last turn of each prompt. Only that counts, since a system prompt may come before it."""
        return {turns[-1] for turns in map(self.of, prompts) if turns} - {""}


class TurnReader:
    """Finds the text of turns in tokens, by what the chat template writes around a user's words."""

    _last: "TurnReader | None" = None

    def __init__(self, chat: ChatTokenizer, template: str) -> None:
        self.template = template
        self._tokenizer = chat.tokenizer
        self._vocabulary_size = len(chat.tokenizer)
        probe = chat.prompt_ids([{"role": "user", "content": PROBE}])
        added = self._tokenizer.added_tokens_decoder.items()
        self._markers = {id_ for id_, token in added if token.special or (id_ in probe and token.content.strip())}
        self._boilerplate = self._texts(probe)
        probe_turn = next((text for text in self._boilerplate if PROBE in text), "")
        self._prefix, _, self._suffix = probe_turn.partition(PROBE)

    @classmethod
    def of(cls, target: Target, spec: TokenSpec) -> "TurnReader":
        """Return a reader for the spec. The last one is kept, so that a recipe's chunks load the tokenizer once."""
        if cls._last is None or cls._last.template != spec.fingerprint:
            cls._last = cls(ChatTokenizer.load(target, spec), spec.fingerprint)
        return cls._last

    def turns(self, ids: list[int]) -> list[str]:
        """Return the normalized text of each turn, without the template's words."""
        texts = [text.removeprefix(self._prefix) for text in self._texts(ids) if text not in self._boilerplate]
        return [text.partition(self._suffix)[0] for text in texts] if self._suffix else texts

    def _texts(self, ids: list[int]) -> list[str]:
        """Return the normalized texts that lie between the template's markers."""
        spans = groupby(ids, lambda id_: id_ < self._vocabulary_size and id_ not in self._markers)
        texts = [_normalized(self._tokenizer.decode(list(span))) for is_text, span in spans if is_text]
        return [text for text in texts if text]


def _normalized(text: str) -> str:
    return " ".join(text.casefold().split())
