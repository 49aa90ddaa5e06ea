"""Read one row's prompt, answer, tools and settings, from its columns and from the call that is logged in it."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hs_assets.conversations.columnar import plain_name
from hs_assets.conversations.conversation import MALFORMED, Conversation, InvalidRow, Message, has_answer
from hs_assets.conversations.formats import (
    answers,
    columns,
    context,
    logs,
    options,
    preferences,
    rendered,
    spare_prompts,
    text_lists,
    tokenized,
    tools,
)
from hs_assets.conversations.formats.columns import AMBIGUOUS, UNKNOWN, AmbiguousColumns, column_value
from hs_assets.conversations.formats.envelopes import opened
from hs_assets.conversations.formats.fields import Fields, Row, decoded, fields_of, first_of
from hs_assets.conversations.formats.media import refuse_placeholders
from hs_assets.conversations.formats.messages import (
    REASONING,
    UNTRAINED,
    is_same_answer,
    is_turn,
    is_turns,
    plain_message,
    reasoning_of,
    text_of,
    to_messages,
)
from hs_assets.conversations.formats.placeholders import refuse_blanked
from hs_assets.conversations.formats.responses import (
    MISSING_HISTORY,
    NOT_LOGGED,
    Response,
    refuse_cut,
    refuse_error_status,
)
from hs_assets.recipe.data import Columns

NO_PROMPT = "no user turn"
TURN_WEIGHTS = ("turn_weights", "message_weights", "loss_weights", "weights", "message_loss_mask", "turn_loss_mask")


@dataclass
class RowConverter:
    """Converts one row. `named` holds the columns that the recipe names, and `named_columns` their plain names."""

    row: Row
    row_fields: Fields
    call: logs.Call
    named: Columns
    named_columns: set[str]
    prompts_only: bool
    _is_rendered = False  # whether the prompt turned out to be a rendered text

    def conversation(self, row_id: str | None, category: str | None) -> Conversation:
        """Return the row as a conversation or a bare prompt, or raise InvalidRow."""
        call = self.call
        response = call.read_response() if call.is_logged else None
        settings = [*call.settings, response.settings] if response else call.settings
        options.refuse_missing_history(settings)
        if tokens := self._token_columns(response):
            input_ids, loss_mask = tokenized.to_tokens(tokens)
            return Conversation(row_id, [], input_ids=input_ids, loss_mask=loss_mask, category=category)

        messages = self._messages(response)
        if not response and messages and messages[-1]["role"] == "assistant" and "cut" not in messages[-1]:
            for fields in settings:
                refuse_cut(fields)
        if not (call.is_logged or self._names_the_answer) and preferences.is_undesirable(call.fields):
            messages = _untrained(messages[:-1] if messages and has_answer(messages[-1]) else messages)
        messages, settings = _take_settings(messages, settings)
        system = self._system_prompt(response)
        given = [message["content"] for message in messages if message["role"] == "system"]
        if system.strip() and not (given and (messages[0]["role"] == "system" or system in given)):
            messages.insert(0, {"role": "system", "content": system})
        elif system.strip() and messages[0] == {"role": "system", "content": ""}:
            messages[0]["content"] = system
        elif call.request and call.request.fields.get("instructions") == system and messages:
            _add_instructions(messages, system)
        while messages and messages[-1]["role"] == "assistant" and not has_answer(messages[-1]):
            messages.pop()  # what is left is a prompt, which the target can be asked to answer
        if call.is_logged and next((turn for turn in messages if turn["role"] != "system"), {}).get("role") == "tool":
            raise InvalidRow(MISSING_HISTORY, "it starts with a tool's result")
        if not any(message["role"] == "user" and message["content"].strip() for message in messages):
            raise InvalidRow(NOT_LOGGED, "its prompt is empty") if call.is_span else InvalidRow(NO_PROMPT)
        refuse_blanked(messages, call.is_logged)
        self._refuse_spare_prompt(messages)

        offered = tools.find_tools(settings)
        # A log holds what was really sent, even if the template then repeated it.
        if self._is_rendered or not call.is_logged:
            if offered and tools.are_listed_in(messages[0], offered):
                offered = None
            messages = tools.without_result_tags(messages)
        if variables := options.template_options(settings):
            next(message for message in messages if message["role"] == "user")["template_options"] = variables
        return Conversation(row_id, messages, offered, category=category)

    @property
    def _names_the_answer(self) -> bool:
        """Whether the recipe says where the answer is, which overrules a row's preferences."""
        return bool(self.named.assistant or self.named.messages)

    def _refuse_spare_prompt(self, messages: list[Message]) -> None:
        """Raise if a list of turns has displaced a prompt column. A log or the recipe settles what the prompt is."""
        call = self.call
        if call.request or call.is_span or self.named.messages or self.named.user:
            return
        if column := columns.list_column(call.fields) or ("chosen" if is_turns(call.fields.get("chosen")) else None):
            spare_prompts.refuse_spare_prompt(call.fields, column, messages, self.named_columns)

    def _token_columns(self, response: Response | None) -> Fields | None:
        """Return the token ids and masks, if the row is read from them. Turns suit any tokenizer, and win."""
        fields = self.call.fields
        if response:
            prompt = fields.get("prompt")
            prompt_ids = response.prompt_ids or first_of(fields, *tokenized.PROMPT_IDS, "input_ids")
            if isinstance(prompt, list) and not isinstance(prompt[0], str | dict):
                prompt_ids = prompt
            if prompt_ids and response.answer_ids and not (logs.turn_list(fields) or self.named.messages):
                refuse_placeholders(prompt if isinstance(prompt, str) else "")
                return {"prompt_ids": prompt_ids, "completion_ids": response.answer_ids}
            return None
        if (
            self.named.messages
            or self.named.user
            or self.named.assistant
            or fields.keys().isdisjoint(tokenized.COLUMNS)
        ):
            return None
        prompts = columns.prompt_columns(fields, answered=True)
        if prompts and first_of(fields, *tokenized.ANSWER_IDS) and str(fields[prompts[0]]).startswith("<|"):
            return fields  # the text is only these ids, decoded
        has_text = prompts and (columns.answer_columns(fields) or self.call.request)
        return None if has_text or self.call.request or columns.list_column(fields) else fields

    def _system_prompt(self, response: Response | None) -> str:
        system = columns.named_or_usual(
            self.row_fields if self.named.system else self.call.fields, self.named.system, columns.SYSTEMS
        )
        if system is None and self._has_instructions_beside_input():
            system = self.row_fields["instructions"]
        if system is None and self.call.is_logged and not self.named.system:
            system = self._logged_system_prompt(response)
        return text_of(system.get("parts", system) if isinstance(system, dict) else system)

    def _has_instructions_beside_input(self) -> bool:
        """Return whether `instructions` is the system prompt, as in the Responses API, and not the user's."""
        fields = self.call.fields
        if "instructions" not in fields or "input" not in fields:
            return False
        return bool(self.call.response or is_turns(fields["input"]) or is_turns(fields.get("output")))

    def _logged_system_prompt(self, response: Response | None) -> Any:
        """Return the instructions that lie in a request's configuration, or in its response."""
        for fields in self.call.settings:
            if found := first_of(fields, "system_instruction", "systeminstruction"):
                return found
        for node in self.call.nodes:  # elsewhere, `system` may name the provider
            if node.name in ("params", "model_parameters") and "system" in node.fields:
                return node.fields["system"]
        instructions = response.settings.get("instructions") if response else None
        return instructions if isinstance(instructions, str) else None

    def _messages(self, response: Response | None) -> list[Message]:
        """Return the turns of the prompt, followed by those of the answer if there is one."""
        call = self.call
        named = self.named
        for column in (named.messages, named.user, named.assistant):
            if column and not columns.has_column(self.row, self.row_fields, column):
                raise AmbiguousColumns(UNKNOWN, self.row)
        messages, is_list = self._prompt()
        if is_list:
            _apply_turn_weights(messages, call.fields)
            messages = self._without_rendering(messages)
        if messages and not self._names_the_answer and preferences.is_not_chosen(messages[-1], call.fields):
            messages.pop()
        last = messages[-1] if messages else {"role": "", "content": ""}
        is_whole = is_list and has_answer(last) and not (call.is_request or named.assistant)
        if is_whole and not response and not (self._is_prefill(last, None) and columns.answer_columns(call.fields)):
            if self._is_rendered:  # some templates do not close the last turn
                last.pop("prefill", None)
            return messages[:-1] if self._is_prefill(last, None) else messages
        answer = self._answer(response, is_structured=is_list or call.is_logged)
        if is_whole and (not answer or is_same_answer(last, answer[-1])):
            return messages
        if answer and answer[0]["role"] in ("system", "user"):  # a preference set's `chosen` repeats the prompt
            starts = (turn for turn in range(len(messages)) if messages[turn:] == answer[: len(messages) - turn])
            return _untrained(messages[: next(starts, 0)]) + answer
        if answer and answer[0]["role"] == "assistant" and self._is_prefill(last, response):
            _continue(messages.pop(), answer[0])
        if call.is_request or (is_list and answer):  # earlier answers are trained in another row, or are made up
            messages = _untrained(messages)
        return messages + answer

    def _without_rendering(self, messages: list[Message]) -> list[Message]:
        """Return the turns with a rendered prompt taken apart, where a tracer or a script has made it the user's."""
        roles = [message["role"] for message in messages]
        was_served_so = self.call.request and self.call.response
        if roles not in (["user"], ["user", "assistant"]) or was_served_so or self._is_rendered:
            return messages
        turns = rendered.turns_of(messages[0]["content"])
        if not turns:
            return messages
        self._is_rendered = True
        answer = [turn | {"content": rendered.without_end(turn["content"], is_raw=True)} for turn in messages[1:]]
        prompt = to_messages(turns)
        if answer and self._is_prefill(prompt[-1], None):
            _continue(prompt.pop(), answer[0])
        return prompt + answer

    def _is_prefill(self, last: Message, response: Response | None) -> bool:
        """Return whether the model was asked to continue the prompt's last turn."""
        if last["role"] != "assistant" or "tool_calls" in last:
            return False
        is_asked = any(fields.get("continue_final_message") is True for fields in self.call.settings)
        return is_asked or last.get("prefill") == last["content"] or bool(response and response.continues_last_turn)

    def _prompt(self) -> tuple[list[Message], bool]:
        """Return the turns before the answer column, and whether the row holds them as a list."""
        fields = self.call.fields
        named_list, named_user = (None, None) if self.call.request else (self.named.messages, self.named.user)
        list_column = named_list or (None if named_user else columns.list_column(fields))
        if list_column:
            speakers = ("user",) if plain_name(list_column) == "turns" else ("user", "assistant")
            messages = to_messages(decoded(column_value(fields, list_column)) or [], speakers)
            if not named_list and not self.call.is_logged:
                messages = _with_history(messages, fields)
            return messages, True
        answered = bool(self.named.assistant or columns.answer_columns(fields))
        found = [named_user] if named_user else columns.prompt_columns(fields, answered)
        if found == ["instructions"] and not named_user and self._has_instructions_beside_input():
            found = ["input"]
        if not found and (isinstance(fields.get("chosen"), list) or preferences.chosen_turns(fields)):
            return [], True
        found = found or _other_prompt_columns(fields)
        if len(found) != 1:
            raise _prompt_problem(self.row, fields, found, self.call.is_logged)
        prompt = column_value(fields, found[0]) if named_user else fields[found[0]]
        prompt = self._unquoted(prompt)
        if turns := self._turns_in_prompt(prompt):
            return to_messages(turns), True
        if isinstance(prompt, list) and all(isinstance(text, str) for text in prompt):
            if answered and len(prompt) > 1:
                raise InvalidRow(MALFORMED, "it has several prompts for one answer")
            return to_messages(prompt, ("user",)), True
        if isinstance(prompt, list) and self.call.request and not isinstance(prompt[0], dict):
            raise InvalidRow(NOT_LOGGED, "its prompt is token ids, and its answer has none")
        if columns.is_record(prompt) and not self.call.is_logged:
            raise AmbiguousColumns(UNKNOWN, self.row)
        asked = plain_message("user", self._with_context(found[0], text_of(prompt)))
        return [*self._history(asked), asked], False

    def _history(self, asked: Message) -> list[Message]:
        """Return the turns before the prompt. An application may have added the prompt, and its answer, to them."""
        fields = self.call.fields
        history = to_messages(_earlier_turns(fields))
        if history[-1:] == [asked]:
            return history[:-1]
        if history[-2:-1] != [asked]:
            return history
        own_answers = [fields[name] for name in columns.answer_columns(fields)]
        return history[:-2] if history[-1]["content"] in own_answers else history

    def _unquoted(self, value: Any) -> Any:
        """Return a text without its JSON encoding, if the row is a span that stores both its input and output so."""
        stored = self.row_fields.get("input")
        if self.call.is_span and isinstance(stored, str) and stored.startswith(("{", "[", '"')):
            with suppress(ValueError):
                return json.loads(value) if isinstance(value, str) and value.startswith('"') else value
        return value

    def _turns_in_prompt(self, prompt: Any) -> list[Any] | None:
        """Return the turns in a prompt that is a list of them, one message or a rendered text. Else return None."""
        value = opened(prompt)
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):  # a batch of one
            value = value[0]
        if isinstance(value, str):
            turns = rendered.turns_of(value)
            self._is_rendered = bool(turns)
            if not turns and self.call.is_logged and (not self.call.request or value.startswith("[{")):
                answers.refuse_broken_envelope(value, is_logged=True)
            return turns
        if is_turn(value) and value.keys() & {"content", "parts", "kwargs"} and value.keys() & {"role", "lc"}:
            return [value]
        return value if is_turns(value) else None

    def _with_context(self, column: str, prompt: str) -> str:
        """Return the prompt of a known column with the row's context below it, such as Alpaca's `input`."""
        fields = self.call.fields
        if plain_name(column) not in columns.KNOWN:
            return prompt
        found = [plain_name(self.named.assistant)] if self.named.assistant else columns.answer_columns(fields)
        answer_column = found[0] if found and not self.call.is_logged else None
        names = context.context_columns(fields, plain_name(column), answer_column)
        names = [name for name in names if name not in self.named_columns]
        if not self.call.is_logged:
            names += context.source_columns(fields, plain_name(column), answer_column, self.named_columns)
        values = [fields[name] for name in names if name != "context" or not _is_turn_list(fields[name])]
        texts = [text_of(value) for value in values if not columns.is_record(value)]
        if not self.named.user and (columns.has_options(fields) or len(texts) < len(values)):
            raise AmbiguousColumns(AMBIGUOUS, self.row)
        contexts = [text for text in texts if text.strip() and text != prompt]
        return "\n\n".join(filter(None, [prompt, *contexts]))

    def _answer(self, response: Response | None, is_structured: bool) -> list[Message]:
        """Return the turns of the answer. `is_structured` says that the prompt was a list or a request."""
        fields = self.call.fields
        if response:
            messages = to_messages(response.turns)
            prompt_ids = response.prompt_ids or fields.get("prompt_token_ids")
            answer_ids = response.answer_ids
        else:
            messages = self._answer_in_column(is_structured)
            prompt_ids = fields.get("prompt_token_ids")
            answer_ids = None
        if prompt_ids and not answer_ids:
            answer_ids = first_of(fields, *tokenized.ANSWER_IDS, "token_ids")
        if len(messages) == 1 and messages[0]["role"] == "assistant":
            text = messages[0]["content"]
            prompt = str(first_of(fields, "prompt", "input", "inputs") or "")
            if self._is_rendered or any(source.get("echo") is True for source in self.call.settings):
                text = rendered.without_header(text.removeprefix(prompt))
            if self._is_rendered and (turns := rendered.turns_in_rollout(prompt, text)):
                return to_messages(turns)
            messages[0]["content"] = rendered.without_end(text, self._is_rendered)
            if answer_ids:
                messages[0] |= tokenized.served_ids(prompt_ids, answer_ids)
        return messages

    def _answer_in_column(self, is_structured: bool) -> list[Message]:
        fields = self.call.fields
        if column := self.named.assistant:
            answer = column_value(self.row_fields, column)
        elif "choices" in fields and (turns := answers.turns_in(fields["choices"], True, self.call.is_logged)):
            return to_messages(turns)
        elif column := self._find_answer_column(is_structured):
            answer = fields[column]
        elif tools.are_calls(fields.get("tool_calls")):
            return to_messages([{"role": "assistant", "tool_calls": fields["tool_calls"]}])
        else:
            return []
        if not (self.named.assistant or self.call.is_logged) and tools.are_calls(fields.get("tool_calls")):
            raise InvalidRow(MALFORMED, "it has both an answer and tool calls, so give their order in `messages`")
        if column == "response":
            refuse_error_status(fields)
        if column == "chosen" and (turns := preferences.chosen_turns(fields)):
            return to_messages(turns)
        if column == "answers" and "tools" in fields and tools.are_calls(answer):
            return to_messages([{"role": "assistant", "tool_calls": answer}])
        answer = self._unquoted(answer)
        answer = text_lists.as_answer(answer, column, self.call, is_structured)
        if turns := answers.turns_in(answer, is_structured, self.call.is_logged):
            return to_messages(turns)
        if self.call.is_api_call:
            answers.refuse_other_body(answer, self.call.asks_for_json)
        answer = answers.single_answer(answer, column)
        content = answer if isinstance(answer, list) else text_of(answer)
        messages = to_messages([{"role": "assistant", "content": content}])
        if isinstance(content, str) and (reasoning := self._reasoning_in_column(content)):
            messages[0]["reasoning_content"] = reasoning
        return messages

    def _reasoning_in_column(self, answer: str) -> str:
        """Return the reasoning in a column of its own, which holds a text or a list of steps, or else nothing."""
        fields = self.call.fields
        others = [name for name in columns.THOUGHTS if name not in self.named_columns]
        value = first_of(fields, *REASONING, *others)
        if not all(isinstance(step, str) for step in (value if isinstance(value, list) else [value])):
            return ""
        reasoning = reasoning_of({"reasoning": value})
        return "" if fields.keys().isdisjoint(REASONING) and reasoning.strip() in answer else reasoning

    def _find_answer_column(self, is_structured: bool) -> str | None:
        """Return the one column that holds the answer, or None. Raise where leaving it out might lose an answer."""
        fields = self.call.fields
        found = [name for name in columns.answer_columns(fields) if name not in self.named_columns]
        if len(found) != 1 and is_structured:  # a rollout has the model's turns beside the right answer
            names = found or [name for name in fields if name.startswith(("output", "response", "completion"))]
            said = [name for name in names if answers.is_said_by_model(fields[name])]
            found = said if len(said) == 1 else found
        if len(found) == 1:
            return found[0]
        may_go_without = self.prompts_only or self.named.user or self.named.messages
        if not may_go_without and (found or (not is_structured and columns.may_hide_an_answer(fields))):
            raise AmbiguousColumns(AMBIGUOUS, self.row)
        return None


def _take_settings(messages: list[Message], settings: list[Fields]) -> tuple[list[Message], list[Fields]]:
    """Return the messages without what they say of the whole conversation, and the settings with it."""
    if not any("settings" in message or message["role"] == "tool" for message in messages):
        return messages, settings
    kept = []
    for message in messages:
        found = message.pop("settings", None)
        settings = [*settings, found] if found else settings
        if message["content"] or message["role"] != "system" or found is None:
            kept.append(message)
    kept, definitions = tools.without_definitions(kept)
    return kept, [*settings, fields_of({"tools": definitions})]


def _add_instructions(messages: list[Message], instructions: str) -> None:
    """Put a request's instructions before its other system turns. Some templates allow only one at the start."""
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": instructions})
    elif messages[0]["content"] != instructions:
        messages[0]["content"] = f"{instructions}\n\n{messages[0]['content']}"


def _apply_turn_weights(messages: list[Message], fields: Fields) -> None:
    """Mark the answers to which a column gives no weight. It has a number for each turn, or for each answer."""
    weights = decoded(first_of(fields, *TURN_WEIGHTS))
    if not isinstance(weights, list):
        return
    turns = messages if len(weights) == len(messages) else [turn for turn in messages if turn["role"] == "assistant"]
    for message, weight in zip(turns, weights, strict=True) if len(turns) == len(weights) else ():
        if message["role"] == "assistant" and weight in UNTRAINED:
            message["train"] = False


def _earlier_turns(fields: Fields) -> Any:
    """Return the value of the row's history column, or its `context` if that is a list of turns."""
    turns = fields["context"] if _is_turn_list(fields.get("context")) else []
    return first_of(fields, *columns.HISTORIES) or turns


def _with_history(messages: list[Message], fields: Fields) -> list[Message]:
    """Return the turns with those of the row's history before them, unless the two have a user's turn in common."""
    turns = _earlier_turns(fields)
    history = to_messages(turns) if is_turns(turns) else []
    asked = {message["content"] for message in messages if message["role"] == "user"}
    if not history or any(turn["role"] == "user" and turn["content"] in asked for turn in history):
        return messages
    if messages and messages[0]["role"] == "system":
        return [messages[0], *(turn for turn in history if turn["role"] != "system"), *messages[1:]]
    return history + messages


def _untrained(messages: list[Message]) -> list[Message]:
    return [message | {"train": False} if has_answer(message) else message for message in messages]


def _is_turn_list(value: Any) -> bool:
    return isinstance(value, list) and is_turns(value)


def _continue(prefill: Message, answer: Message) -> None:
    """Put the prefill before the answer's text, unless the server has echoed it, and note where it ends."""
    text = prefill["content"]
    if not answer["content"].startswith(text):
        answer["content"] = text + answer["content"]
    if "reasoning_content" in prefill:
        answer.setdefault("reasoning_content", prefill["reasoning_content"])
    if text:
        answer["prefill"] = text


def _other_prompt_columns(fields: Fields) -> list[str]:
    """Return the columns that hold a trajectory or a rendered conversation, for a row with no usual prompt column."""
    if name := logs.turn_list(fields):
        return [name]
    return [name for name, value in fields.items() if isinstance(value, str) and rendered.turns_of(value)]


def _prompt_problem(row: Row, fields: Fields, prompt_columns: list[str], is_logged: bool) -> InvalidRow:
    """Return the error for a row that has no prompt column, or several."""
    if prompt_columns:
        return AmbiguousColumns(AMBIGUOUS, row)
    if broken := first_of(fields, "messages", "conversations", "conversation"):
        if isinstance(broken, str):
            refuse_blanked([{"role": "user", "content": broken}], is_logged)
            answers.refuse_broken_envelope(broken, is_logged)
        return InvalidRow(MALFORMED, f"the messages are not a list, but {broken!r:.40}")
    empty_columns = {plain_name(key) for key in row} - fields.keys()
    if empty_columns & {*columns.PROMPTS, *columns.MESSAGES}:
        return InvalidRow(NO_PROMPT)
    return AmbiguousColumns(UNKNOWN, row)
