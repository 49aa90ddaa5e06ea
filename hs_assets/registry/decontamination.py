"""The training rows that repeat an evaluation prompt, as text or as tokens. Importing this loads no torch."""

from collections.abc import Callable
from itertools import groupby

from hs_assets.conversations.chunks import conversations_artifact, read_conversations
from hs_assets.conversations.conversation import Conversation
from hs_assets.registry.eval_prompts import Prompts
from hs_assets.store.specs import TokenSpec
from hs_assets.store.store import Record, Store
from hs_assets.target.pin import Target
from hs_assets.tokens.tokenizer import ChatTokenizer

PROBE = "a question to find the turn by"


class Repeats(Record):
    ids: dict[int, str]  # by row number
    template: str | None  # the fingerprint of what read the tokens, if either side had any


def find_contaminated_rows(
    prompts: Prompts, store: Store, digest: str, templating: Callable[[], tuple[Target, TokenSpec]]
) -> dict[int, str]:
    """A chunk's rows in which a user says what an evaluation prompt says, letter case and spacing aside."""
    path = _path(prompts, digest)
    if (found := store.read(path, Repeats)) and (not found.template or found.template == templating()[1].fingerprint):
        return found.ids
    reader: TurnReader | None = None

    def said(row: Conversation) -> list[str]:
        nonlocal reader
        if row.input_ids is None:
            return [_plain(message["content"]) for message in row.messages if message["role"] == "user"]
        reader = reader or TurnReader.of(*templating())
        return reader.turns(row.input_ids)

    asked = {text for row in prompts.rows for text in said(row)[-1:]} - {""}  # before it may be a system prompt
    rows = enumerate(read_conversations(conversations_artifact(store, digest)))
    ids = {number: row.id[:80] for number, row in rows if not asked.isdisjoint(said(row))}
    store.replace(path, Repeats(ids=ids, template=reader.template if reader else None))
    return ids


def recorded_contaminated_rows(prompts: Prompts, store: Store, digest: str) -> dict[int, str]:
    """Return what `repeats` last found in a chunk, which is nothing if it has not looked. Reads no rows."""
    found = store.read(_path(prompts, digest), Repeats)
    return found.ids if found else {}


def _path(prompts: Prompts, digest: str) -> str:
    return f"prompts/{prompts.digest}/{digest}.json"


class TurnReader:
    """Finds texts in tokens: what lies between the template's markers, less what it writes around a user's words."""

    _last: "TurnReader | None" = None

    def __init__(self, sampler: ChatTokenizer, template: str) -> None:
        self.template, self._tokenizer, self._size = template, sampler.tokenizer, len(sampler.tokenizer)
        probe = sampler.prompt_ids([{"role": "user", "content": PROBE}])
        added = self._tokenizer.added_tokens_decoder.items()
        self._markers = {id_ for id_, token in added if token.special or (id_ in probe and token.content.strip())}
        self._frame = self._pieces(probe)
        self._before, _, self._after = next((piece for piece in self._frame if PROBE in piece), "").partition(PROBE)

    @classmethod
    def of(cls, target: Target, spec: TokenSpec) -> "TurnReader":
        """Loaded once for all of a recipe's chunks."""
        if not (reader := cls._last) or reader.template != spec.fingerprint:
            reader = cls._last = cls(ChatTokenizer.load(target, spec), spec.fingerprint)
        return reader

    def turns(self, ids: list[int]) -> list[str]:
        pieces = (piece.removeprefix(self._before) for piece in self._pieces(ids) if piece not in self._frame)
        return [piece.partition(self._after)[0] if self._after else piece for piece in pieces]

    def _pieces(self, ids: list[int]) -> list[str]:
        runs = groupby(ids, lambda id_: id_ < self._size and id_ not in self._markers)
        return list(filter(None, (_plain(self._tokenizer.decode(list(run))) for is_text, run in runs if is_text)))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
