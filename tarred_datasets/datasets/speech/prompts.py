"""A manifest line as the tokens of a prompted model. NeMo's own formatter makes them, from a Lhotse cut."""

import contextlib
import importlib
from collections.abc import Mapping
from typing import Any

from tarred_datasets.engine.lines import FILE_ID, Line
from tarred_datasets.errors import ManifestError
from tarred_datasets.text import any_tokenizer
from tarred_datasets.text.transcripts import Transcripts

# A cut has these in its own fields.
_NOT_CUSTOM = frozenset(("audio_filepath", "duration", FILE_ID, "recording_id", "supervisions"))


class Prompts:
    """`formatter` is a `PromptFormatter` of NeMo's. With `counts_prompt`, a line's tokens include those of its prompt.

    NeMo and Lhotse are imported here, so that forked workers have them already.
    """

    def __init__(self, formatter: Any, counts_prompt: bool) -> None:
        lhotse = importlib.import_module("lhotse")
        batches = importlib.import_module("nemo.collections.asr.data.audio_to_text_lhotse_prompted")
        functions = importlib.import_module("nemo.collections.common.data.prompt_fn")
        self.formatter, self.tokenizer, self.counts_prompt = formatter, formatter.tokenizer, counts_prompt
        self.batch_type, self.cut_set = batches.PromptedAudioToTextMiniBatch, lhotse.CutSet
        self._cut, self._supervision = lhotse.MonoCut, lhotse.SupervisionSegment
        self._recording, self._audio_source = lhotse.Recording, lhotse.AudioSource
        self._format = functions.get_prompt_format_fn(lhotse.MonoCut, formatter)
        slots = formatter.get_slots("user")
        self._switches = [name for name, kind in slots.items() if kind.matches("true") and not kind.matches("any text")]
        self.fields: tuple[str, ...] = (*slots, "taskname") if "task" in slots else tuple(slots)

    @property
    def is_nemos_own(self) -> bool:
        """If so, a prompt depends on no more of a line than `fields`."""
        return any_tokenizer.is_nemos(type(self.formatter)) and any_tokenizer.is_nemos(self._format)

    def definition(self) -> object:
        """JSON from which all token counts follow, given the lines. None unless all of the code is NeMo's."""
        is_known = self.is_nemos_own and any_tokenizer.is_nemos(type(self.tokenizer))
        tokenizer = any_tokenizer.definition(self.tokenizer) if is_known else None
        return tokenizer and [self.formatter.NAME, self.counts_prompt, tokenizer]

    def cut(self, line: Line, transcripts: Transcripts, name: str, frames: int, sample_rate: int) -> Any:
        """The line as NeMo's metrics and formatters read it. Its recording has a length, but no audio."""
        seconds = frames / sample_rate
        custom = {key: value for key in line if key not in _NOT_CUSTOM and (value := line.get(key)) is not None}
        for key in self._switches:
            if isinstance(custom.get(key), bool):  # YAML reads `pnc: yes` so, and the formatter takes only text.
                custom[key] = "yes" if custom[key] else "no"
        own = Line(line.lines, line.number)  # No tag changes the transcript or its language, as in NeMo.
        text, language = transcripts.text(own, None), transcripts.lang(own) or _first_language(own)
        supervision = self._supervision(name, name, 0, seconds, text=text, language=language)
        recording = self._recording(name, [self._audio_source("shar", [0], "")], sample_rate, frames, seconds)
        return self._cut(name, 0, seconds, 0, [supervision], recording=recording, custom=custom)

    def tokens(self, cut: Any, line: Line) -> Mapping[str, Any]:
        """NeMo's tensors: `context_ids` for the prompt, `answer_ids` for the transcript, and `input_ids` for both."""
        try:
            tokens: Mapping[str, Any] = self._format(cut, self.formatter)
        except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            found = {key: cut.custom[key] for key in self.fields if key in cut.custom}
            raise ManifestError(
                f"{line.place} makes no {self.formatter.NAME} prompt from {found} and the language "
                f"{cut.supervisions[0].language!r}. NeMo says: {error!r:.300}. Correct the line, or give its source "
                "the fields as tags in input_cfg; prompt_defaults is only for transcribing."
            ) from error
        return tokens

    def count(self, transcripts: Transcripts, line: Line) -> int:
        with contextlib.suppress(ManifestError):  # It is raised or skipped when the row is read.
            cut = self.cut(line, transcripts, "", 1, 1)
            if self.counts_prompt:
                return len(self.tokens(cut, line)["input_ids"])
            if cut.supervisions[0].text:
                return len(self.tokens(cut, line)["answer_ids"])
        return 0


def _first_language(line: Line) -> Any:
    """For a cut whose supervisions differ in it, NeMo takes that of the first."""
    match line.get("supervisions"):
        case [{"language": language}, *_]:
            return language
    return None
