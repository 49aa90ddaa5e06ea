"""Tell the preferred answer from the others in a row of a preference set."""

from hs_assets.conversations.conversation import Message, has_answer
from hs_assets.conversations.formats import answers, columns, rendered
from hs_assets.conversations.formats.fields import Fields, decoded, first_of
from hs_assets.conversations.formats.messages import is_same_answer, is_turns, to_messages


def is_undesirable(fields: Fields) -> bool:
    """Return whether the row is an unpaired preference, as KTO takes them, that counts against its answer."""
    is_kto = "kto_tag" in fields or "completion" in fields or columns.list_column(fields)
    return bool(is_kto) and str(first_of(fields, *columns.LABELS)).lower() == "false"


def is_not_chosen(turn: Message, fields: Fields) -> bool:
    """Return whether the row is a preference pair, and the turn is another answer than the chosen one."""
    if not has_answer(turn) or not {"chosen", "rejected"} <= fields.keys():
        return False
    if is_turns(fields["chosen"]):
        return not is_same_answer(turn, to_messages(fields["chosen"])[-1])
    return fields["chosen"] != fields["rejected"] == turn["content"]


def chosen_turns(fields: Fields) -> list[Fields] | None:
    """Return the turns of `chosen`, if it is a text that holds them as a list or rendered. Else return None."""
    chosen = fields.get("chosen")
    if not isinstance(chosen, str) or "rejected" not in fields:
        return None
    if is_turns(chosen) and is_turns(fields["rejected"]) and answers.is_said_by_model(decoded(chosen)[-1]):
        return decoded(chosen)
    turns = rendered.turns_of(chosen)
    return [{key: value for key, value in turn.items() if key != "prefix"} for turn in turns] if turns else None
