"""Where the assistant's turns lie in the text that a chat template writes."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from tarred_datasets.errors import ConfigError

Messages = list[dict[str, Any]]
Span = tuple[int, int]
Render = Callable[..., str]
"""From messages, and any options of `apply_chat_template`, to text."""

GENERATION_MARK = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")

# Digits come through a template's filters unchanged.
_STAND_IN, _QUESTION = "80417395261830945772", "59120384756019283746"
_REMEDY = "Put {% generation %} and {% endgeneration %} around the assistant's turns in the tokenizer's chat_template"


class Unclear(Exception):
    """Why a conversation's tokens or labels cannot be told."""


class MarkedTurns:
    """The turns are what the template's `{% generation %}` blocks write."""

    def __init__(self, render: Render, template: str) -> None:
        self._render = render
        # Block tags on both sides keep the white space around a mark as it was.
        self._showing_marks = GENERATION_MARK.sub(rf"{{%\1 if true %}}{_STAND_IN}{{% endif \2%}}", template)

    def spans(self, messages: Messages, text: str) -> list[Span]:
        parts = self._render(messages, chat_template=self._showing_marks).split(_STAND_IN)
        if "".join(parts) != text or len(parts) % 2 == 0:
            raise Unclear("the chat template alters what its generation marks enclose. Move the marks outwards")
        if len(parts) == 1 and any(message["role"] == "assistant" for message in messages):
            raise Unclear(f"the chat template marks none of its turns. {_REMEDY}")
        spans, at = [], 0
        for before, turn in zip(parts[::2], parts[1::2], strict=False):
            start = at + len(before)
            at = start + len(turn)
            spans.append((start, at))
        return spans


class UnmarkedTurns:
    """A turn is what changes when the conversation is written again with a stand-in for that one message.

    Nothing is searched for in the messages, so they may say anything. Each turn is seen among all the others, so a
    template may write earlier turns in another way than the last.
    """

    def __init__(self, render: Render, added_tokens: Iterable[str]) -> None:
        self._render = render
        self._added = tuple(token for token in added_tokens if token.strip())
        question = {"role": "user", "content": _QUESTION}
        try:
            asked, prompt = render([question]), render([question], add_generation_prompt=True)
            before, after = self._around([question, {"role": "assistant"}], 1)
        except Unclear as error:
            raise ConfigError(f"A question and its answer cannot be written: {error}. {_REMEDY}.") from None

        # What stands between the prompt and the message, such as an empty block of thoughts, is the model's to write.
        opening = before.removeprefix(prompt) if prompt != asked and before.startswith(prompt) else ""
        self._opening = opening if opening.strip() else ""
        self._before_question, _, after_question = asked.partition(_QUESTION)
        self._plain_closing, token = self._first_token(after)
        self._closings = [self._plain_closing + token] if token else []
        space, token = self._first_token(after_question)
        if token:  # An earlier answer may end as a question does, and only the last in its own way.
            self._closings.append(space + token)

    def spans(self, messages: Messages, text: str) -> list[Span]:
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        return [self._span(messages, number, text) for number in turns]

    def _span(self, messages: Messages, number: int, text: str) -> Span:
        before, after = self._around(messages, number)
        before = before.removesuffix(self._opening)
        closing = self._closing(after)
        if closing is not None and text.startswith(before.rstrip()) and text.endswith(rest := after[len(closing) :]):
            # An empty turn may lack the space after its header, and a call of a tool may end in another token.
            start = len(before if text.startswith(before) else before.rstrip())
            stop = len(text) - len(rest)
            if start <= stop and text.endswith((closing.strip(), *self._added), start, stop):
                return start, stop
        raise Unclear(f"it cannot be told where message {number + 1} starts and ends. {_REMEDY}")

    def _around(self, messages: Messages, number: int) -> tuple[str, str]:
        """What the template writes before and after a stand-in for all that this message says."""
        message = messages[number]
        content = [{"type": "text", "text": _STAND_IN}] if isinstance(message.get("content"), list) else _STAND_IN
        stand_in = {key: message[key] for key in ("role", "name") if key in message} | {"content": content}
        try:
            parts = self._render([*messages[:number], stand_in, *messages[number + 1 :]]).split(_STAND_IN)
        except Unclear as error:
            raise Unclear(f"with plain text as message {number + 1}, {error}. {_REMEDY}") from None
        if len(parts) != 2:
            raise Unclear(f"the chat template writes message {number + 1} {len(parts) - 1} times. {_REMEDY}")
        return parts[0], parts[1]

    def _closing(self, after: str) -> str | None:
        """The start of what follows a message, up to its end-of-turn token. None if that is in doubt."""
        for closing in self._closings:
            if after.startswith(closing):
                return closing
        if plain := self._plain_closing.rstrip():
            return plain if after.startswith(plain) else None
        space, token = self._first_token(after)
        may_end_the_turn = self._closings and token and not space.strip() and token not in self._before_question
        return None if may_end_the_turn else ""

    def _first_token(self, text: str) -> tuple[str, str]:
        """The text before the first of the tokenizer's added tokens, and that token if there is one."""
        found = [(text.index(token), -len(token), token) for token in self._added if token in text]
        at, _, token = min(found, default=(len(text), 0, ""))
        return text[:at], token
