"""Conversations through a tokenizer's chat template, with a mask of the assistant's turns."""

import bisect
import copy
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import ConfigError
from tarred_datasets.text.chat_turns import GENERATION_MARK, MarkedTurns, Messages, Span, Unclear, UnmarkedTurns
from tarred_datasets.text.huggingface import plain_backend

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Chat(NamedTuple):
    """`spans` are the assistant's turns in `text`."""

    messages: Messages
    text: str
    spans: list[Span]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        import tokenizers

        if not tokenizer.is_fast:
            raise ConfigError(
                f"{type(tokenizer).__name__} does not tell where its tokens lie in a text, which the mask of a "
                "conversation needs. Give the model's fast tokenizer."
            )
        self._tokenizer = copy.deepcopy(tokenizer)
        # No special tokens are added, so all that a post-processor would do is take spaces out of the offsets.
        self._tokenizer.backend_tokenizer.post_processor = tokenizers.processors.Sequence([])
        template = tokenizer.get_chat_template()
        self._turns = (
            MarkedTurns(self._text, template)
            if GENERATION_MARK.search(template)
            else UnmarkedTurns(self._text, tokenizer.get_added_vocab())
        )

    def render(self, conversation: object) -> Chat:
        messages = _messages(conversation)
        text = self._text(messages)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Unclear(f"it has half of a surrogate pair, {text[error.start]!r}. Correct the text") from None
        return Chat(messages, text, self._turns.spans(messages, text))

    def tokenize(self, chats: list[Chat]) -> list[Any]:
        texts = [chat.text for chat in chats]
        return list(plain_backend(self._tokenizer).encode_batch(texts, add_special_tokens=False))

    def mask(self, chat: Chat, encoding: Any) -> Array:
        """True at the tokens that hold any of a turn."""
        if getattr(self._tokenizer, "sanitize_control_tokens", False):
            sanitized = self._tokenizer.apply_chat_template(chat.messages, return_dict=False)
            if sanitized != encoding.ids:
                raise Unclear("a message spells out a control token, which this tokenizer rewrites. Remove it")
        offsets = encoding.offsets
        mask = np.zeros(len(offsets), bool)
        for start, stop in chat.spans:
            first = bisect.bisect_right(offsets, start, key=itemgetter(1))
            last = bisect.bisect_left(offsets, stop, key=itemgetter(0)) - 1
            if start < stop and first <= last:
                mask[first : last + 1] = True
                for edge in (first, last):
                    mask[edge] = _belongs(chat.text, offsets[edge], (start, stop))
        return mask

    def _text(self, messages: Messages, **options: Any) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # A template is a program, and may fail in any way.
            raise Unclear(f"the chat template fails ({type(error).__name__}: {error})") from None


def _belongs(text: str, token: Span, turn: Span) -> bool:
    """Whether a token at the edge of a turn is part of it. White space goes with the word that it is joined to."""
    start, stop = max(token[0], turn[0]), min(token[1], turn[1])
    inside, outside = text[start:stop], text[token[0] : start] + text[stop : token[1]]
    if inside.strip() and outside.strip():
        raise Unclear(
            f"the token {text[token[0] : token[1]]!r} lies partly in an assistant's turn and partly outside. "
            "Let the chat template set turns apart by special tokens or line breaks"
        )
    return not outside.strip()


def _messages(conversation: object) -> Messages:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise Unclear(f"a conversation must be a list of one or more messages, got {conversation!r:.80}")
    messages = [_message(given, number) for number, given in enumerate(conversation, 1)]
    roles = [message["role"] for message in messages]
    if "assistant" not in roles and (unknown := [role for role in roles if role not in _ROLES]):
        raise Unclear(f"no message has the role 'assistant', so none is a label. If {unknown[-1]!r} is that, rename it")
    return messages


def _message(given: object, number: int) -> dict[str, Any]:
    """One that calls tools needs no content."""
    message = dict(given) if isinstance(given, Mapping) else {}
    if message.get("role") is None and isinstance(speaker := message.get("from"), str):
        message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
    content = message.get("content")
    says_something = isinstance(content, str | list) or (content is None and message.get("tool_calls"))
    if not isinstance(message.get("role"), str) or not says_something:
        raise Unclear(f"message {number} must have a 'role' and text as its 'content', got {given!r:.80}")
    return message
