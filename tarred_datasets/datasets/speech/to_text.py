"""Speech-to-text datasets, with NeMo's names, arguments, samples and batches."""

import warnings
from collections.abc import Iterable
from typing import Any, Unpack

from tarred_datasets.catalogs.opening import Data
from tarred_datasets.datasets.speech.base import SpeechOptions
from tarred_datasets.datasets.speech.transcribed import _TarredAudioToTextDataset
from tarred_datasets.formats.json_lines import ParseFunc
from tarred_datasets.storage.patterns import Paths
from tarred_datasets.text.characters import CharParser
from tarred_datasets.text.huggingface import is_from_transformers
from tarred_datasets.text.tokenizers import parser_of


class TarredAudioToCharDataset(_TarredAudioToTextDataset):
    """Speech with its transcript as characters, with NeMo 3.0's arguments and tensors.

    A sample is float32 audio `[T]`, its length, int64 tokens `[U]` and their length. A batch has the same four fields,
    and pads audio with zeros and tokens with `pad_id`, on the right. Nothing is decoded until it is read.

    A token's ID is its character's position in `labels`. The IDs equal NeMo's even where NeMo misreads a text, because
    trained models depend on them. With the default indices, characters that are not labels vanish from the tokens, and
    the dataset names them in one warning. A line's `token_labels` are used in place of its transcript.

    Args:
        audio_tar_filepaths: The tars, as a path, URL or pattern such as "audio_{0..3}.tar", or a list of those. With
            None, each line names a loose file, beside the manifest or from the working folder.
        manifest_filepath: One or more manifests of JSON lines. With None, the tars hold the transcripts: `X.txt` or
            `X.json` beside `X.wav`.
        labels: The characters, in the order of their IDs. A label of several characters, such as `<noise>`, matches a
            whole word. None stands for Python's `string.printable`.
        int_values: Accepted as in NeMo, and changes nothing: the float32 values are the same either way.
        blank_index: This ID is removed from the tokens, after unknown characters have been given `unk_index`.
        unk_index: The ID of a character that is not in `labels`.
        normalize: Whether `parser` is applied. False leaves the text as it is, capitals included.
        bos_id: An ID to put before the tokens, or None.
        eos_id: An ID to put after the tokens, or None.
        parser: How text is normalised. "en" transliterates to ASCII, lower-cases, spells out numbers, abbreviations,
            `+`, `&` and `%`, and turns other punctuation that is not in `labels` into spaces. "base" only strips and
            lower-cases; use it for any script other than plain Latin. "ru" is like "en", but the only symbol that it
            spells out is `+`, as "плюс". As in NeMo it transliterates Cyrillic too, so Cyrillic labels need "base".
        pad_id: The ID that pads the tokens of a batch.
        shard_manifests: Accepted as in NeMo, and changes nothing: every rank reads all manifests.
        return_sample_id: Give a fifth field, the sample's index among the kept lines, which `get_manifest_sample`
            takes. In a batch it is an int32 tensor.
        manifest_parse_func: A function of each raw line and the manifest's path, for manifests of another form. It
            returns a dict with `audio_file`, `duration` and any of `text`, `offset`, `speaker`, `orig_sr`,
            `token_labels` and `lang`, or None to leave the line out. Its results are not cached.
        max_utts: Keep only this many lines, the first that pass the limits. 0 keeps all.
        add_misc: Accepted as in NeMo, and changes nothing.
        **options: These, `shuffle_n`, `shard_strategy`, `global_rank` and `world_size` are described on
            `td.TarredDataset`. `sample_rate`, `augmentor`, `min_duration`, `max_duration`, `trim` and
            `channel_selector` are described on `td.AudioDataset`.

    Attributes:
        collection: The kept lines, as a `td.ASRAudioText`. It is also `manifest_processor.collection`.

    Example:
        ```python
        tars, manifest = "data/train/audio_{0..3}.tar", "data/train/tarred_audio_manifest.json"
        dataset = td.TarredAudioToCharDataset(tars, manifest, list(" abcdefghijklmnopqrstuvwxyz'"), 16000)
        for audio, audio_lengths, tokens, token_lengths in td.Loader(dataset, batch_duration=600, shuffle=True):
            ...
        ```
    """

    def __init__(
        self,
        audio_tar_filepaths: Data,
        manifest_filepath: Paths | None,
        labels: Iterable[str] | None,
        sample_rate: int,
        int_values: bool = False,
        augmentor: Any = None,
        shuffle_n: int = 0,
        min_duration: float | None = None,
        max_duration: float | None = None,
        blank_index: int = -1,
        unk_index: int = -1,
        normalize: bool = True,
        trim: bool = False,
        bos_id: int | None = None,
        eos_id: int | None = None,
        parser: str = "en",
        pad_id: int = 0,
        shard_strategy: str = "scatter",
        shard_manifests: bool = False,
        global_rank: int = 0,
        world_size: int = 0,
        return_sample_id: bool = False,
        manifest_parse_func: ParseFunc | None = None,
        *,
        max_utts: int = 0,
        add_misc: bool = False,
        **options: Unpack[SpeechOptions],
    ) -> None:
        self.labels = labels
        super().__init__(
            audio_tar_filepaths,
            manifest_filepath,
            CharParser(labels, parser, unk_index, blank_index, normalize),
            sample_rate=sample_rate,
            int_values=int_values,
            augmentor=augmentor,
            shuffle_n=shuffle_n,
            min_duration=min_duration,
            max_duration=max_duration,
            trim=trim,
            bos_id=bos_id,
            eos_id=eos_id,
            pad_id=pad_id,
            shard_strategy=shard_strategy,
            shard_manifests=shard_manifests,
            global_rank=global_rank,
            world_size=world_size,
            return_sample_id=return_sample_id,
            manifest_parse_func=manifest_parse_func,
            max_utts=max_utts,
            **options,
        )


class TarredAudioToBPEDataset(_TarredAudioToTextDataset):
    """Speech with its transcript as subword tokens, with NeMo 3.0's arguments and tensors.

    A sample is float32 audio `[T]`, its length, int64 tokens `[U]` and their length. A batch has the same four fields,
    padded on the right: audio with zeros, and tokens with the tokenizer's padding ID if that is above 0, or else with
    0. Nothing is decoded until it is read. A line's `token_labels` are used in place of its transcript.

    Args:
        tokenizer: A tokenizer from transformers, or any object with `text_to_ids(text)`, such as NeMo's tokenizers and
            `td.SentencePieceTokenizer`. A `td.AggregateTokenizer` goes by each line's `lang`.
        use_start_end_token: Add special tokens. A tokenizer from transformers adds its own, for the language and task
            of each line. For any other, its `bos_id` and `eos_id` are added if they are above 0. As in NeMo, an ID of 0
            counts as none, and it gives a warning.
        **options: These, and all other arguments, are as for `td.TarredAudioToCharDataset`.

    Attributes:
        collection: The kept lines, as a `td.ASRAudioText`. It is also `manifest_processor.collection`.

    Example:
        ```python
        tars, manifest = "data/train/audio_{0..3}.tar", "data/train/tarred_audio_manifest.json"
        dataset = td.TarredAudioToBPEDataset(tars, manifest, td.SentencePieceTokenizer("tokenizer.model"), 16000)
        for audio, audio_lengths, tokens, token_lengths in td.Loader(dataset, batch_duration=600, shuffle=True):
            ...
        ```
    """

    def __init__(
        self,
        audio_tar_filepaths: Data,
        manifest_filepath: Paths | None,
        tokenizer: Any,
        sample_rate: int,
        int_values: bool = False,
        augmentor: Any = None,
        shuffle_n: int = 0,
        min_duration: float | None = None,
        max_duration: float | None = None,
        trim: bool = False,
        use_start_end_token: bool = True,
        shard_strategy: str = "scatter",
        shard_manifests: bool = False,
        global_rank: int = 0,
        world_size: int = 0,
        return_sample_id: bool = False,
        manifest_parse_func: ParseFunc | None = None,
        *,
        max_utts: int = 0,
        add_misc: bool = False,
        **options: Unpack[SpeechOptions],
    ) -> None:
        self.tokenizer = tokenizer
        parser = parser_of(tokenizer, special_tokens=use_start_end_token)
        needs_ends = use_start_end_token and not is_from_transformers(tokenizer)
        bos_id, eos_id = (_end_token(tokenizer, name) if needs_ends else None for name in ("bos_id", "eos_id"))
        super().__init__(
            audio_tar_filepaths,
            manifest_filepath,
            parser,
            sample_rate=sample_rate,
            int_values=int_values,
            augmentor=augmentor,
            shuffle_n=shuffle_n,
            min_duration=min_duration,
            max_duration=max_duration,
            trim=trim,
            bos_id=bos_id,
            eos_id=eos_id,
            pad_id=parser.pad_id,
            shard_strategy=shard_strategy,
            shard_manifests=shard_manifests,
            global_rank=global_rank,
            world_size=world_size,
            return_sample_id=return_sample_id,
            manifest_parse_func=manifest_parse_func,
            max_utts=max_utts,
            **options,
        )


def _end_token(tokenizer: Any, name: str) -> int | None:
    index = getattr(tokenizer, name, None)
    if index == 0:
        warnings.warn(
            f"The tokenizer's {name} is 0, which NeMo takes for none, so that token is not added. To have it, give it "
            "another ID; to silence this, pass use_start_end_token=False.",
            stacklevel=4,
        )
    return int(index) if index is not None and index > 0 else None
