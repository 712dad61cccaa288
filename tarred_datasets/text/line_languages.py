"""The special tokens that tell a multilingual model a line's language and task, found without touching a tokenizer."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.text.huggingface import language_codes, own_ends

Ends = tuple[list[int], list[int]]

_ENGLISH_ONLY_EOS = 50256  # Such models have the tokens of all languages and tasks too, but never learned them.
_TASKS = {  # With the names that NeMo's manifests use.
    "transcribe": "transcribe",
    "asr": "transcribe",
    "translate": "translate",
    "ast": "translate",
    "s2t_translation": "translate",
}


class WhisperEnds:
    """Whisper is told the language that is spoken, and whether to write that down or to translate it into English."""

    _SPOKEN = ("source_lang", "lang", "language")
    _TASK = ("task", "taskname")
    columns = (*_SPOKEN, "target_lang", *_TASK)

    def __init__(self, tokenizer: Any) -> None:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        self._ids: dict[str, int] = tokenizer.get_added_vocab()
        known = {name: code for name, code in TO_LANGUAGE_CODE.items() if f"<|{code}|>" in self._ids}
        self._codes: dict[str, str] = {code: code for code in known.values()} | known
        self._eos: int = tokenizer.eos_token_id
        self._language, self._task = tokenizer.language, tokenizer.task
        self._timestamps = bool(tokenizer.predict_timestamps)

    @property
    def settings(self) -> object:
        return [self._language, self._task, self._timestamps]

    def __call__(self, line: Mapping[str, Any]) -> Ends:
        stated = _first(line, self._TASK)
        stated = stated and _TASKS[_known("task", stated.lower(), _TASKS)]
        target = _first(line, ["target_lang"])
        # The language that is written says nothing of the speech in a translation.
        written = None if (stated or self._task) == "translate" else target
        spoken = _first(line, self._SPOKEN) or written or self._language
        language = None if spoken is None else self._code(spoken)
        task = self._task_of(stated, language, target)
        if self._eos == _ENGLISH_ONLY_EOS:
            if language not in (None, "en") or task == "translate":
                raise ValueError(f"this Whisper only transcribes English, and is asked to {task} {spoken!r}")
            language = task = None
        names = ["startoftranscript", language, task, None if self._timestamps else "notimestamps"]
        return [self._ids[f"<|{name}|>"] for name in names if name], [self._eos]

    def _code(self, language: str) -> str:
        return self._codes[_known("language", language.lower(), self._codes)]

    def _task_of(self, stated: str | None, language: str | None, target: str | None) -> str | None:
        if target is None:
            # `generate` transcribes when it is given only a language, so labels without a task would not match it.
            return stated or self._task or ("transcribe" if language else None)
        if self._code(target) == language and (stated != "translate" or language == "en"):
            return stated or "transcribe"
        if self._code(target) != "en" or stated == "transcribe":
            raise ValueError(
                f"its target_lang is {target!r} and its speech is in {language!r}, but Whisper either transcribes, "
                "or translates into English"
            )
        return "translate"


class TargetEnds:
    """Of a translation model's tokenizer, such as mBART's or NLLB's, which is told the language that is written."""

    columns = ("target_lang", "lang", "language")

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)
        self._codes = language_codes(tokenizer)
        self.settings = self._language = tokenizer.tgt_lang and tokenizer.tgt_lang.strip("_")
        self._found: dict[str, Ends] = {}

    def __call__(self, line: Mapping[str, Any]) -> Ends:
        language = _first(line, self.columns) or self._language
        if not language:
            raise ValueError("the tokenizer is multilingual, and needs 'lang' on the line or a tgt_lang of its own")
        if language not in self._found:
            with_region = [code for code in self._codes if code.partition("_")[0] == language]  # `fr_XX` for `fr`.
            code = with_region[0] if len(with_region) == 1 else _known("language", language, self._codes)
            self._tokenizer.src_lang = self._tokenizer.tgt_lang = code
            self._found[language] = own_ends(self._tokenizer, "text_target")
        return self._found[language]


def ends_by_line(tokenizer: Any) -> WhisperEnds | TargetEnds | None:
    """None for a tokenizer that puts the same tokens around every text."""
    if hasattr(tokenizer, "set_prefix_tokens") and hasattr(tokenizer, "predict_timestamps"):
        return WhisperEnds(tokenizer)
    return TargetEnds(tokenizer) if language_codes(tokenizer) else None


def _first(line: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((str(value) for name in names if (value := line.get(name)) not in (None, "")), None)


def _known(kind: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        hint = arguments.nearest(name, known).rstrip(".")
        raise ValueError(f"the tokenizer has no {kind} {name!r} ({hint})")
    return name
