"""A Loader that does only what any training must, for data that comes without a config."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from tarred_datasets.audio.decode import open_recording
from tarred_datasets.catalogs.folders import Located, is_manifest
from tarred_datasets.catalogs.members import Members
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.catalogs.opening import find_speech, open_in_place
from tarred_datasets.catalogs.tokens.metadata import Metadata
from tarred_datasets.datasets.speech.audio import AudioDataset
from tarred_datasets.datasets.tokens.sentences import TarredSentenceDataset, TarredTranslationDataset
from tarred_datasets.datasets.tokens.windows import TarredL2RLanguageModelingDataset
from tarred_datasets.engine.dataset import Dataset
from tarred_datasets.engine.loader.loader import Loader
from tarred_datasets.engine.reading.reader import DATA_FAULTS
from tarred_datasets.formats.npy import PICKLE_SUFFIXES
from tarred_datasets.formats.pickles import unpickle
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.tools.in_place import locate_tars

_BATCH_SIZE = 32
_FIRST_CLIPS = 16
_MOST_TRIED = 1000


def plain_loader(
    data: str, manifest: str | None, sample_rate: int | None, storage_options: Any, **caps: float | None
) -> Loader:
    storage = Storage(None, storage_options)
    in_place = open_in_place(data, manifest, storage, strict=False) is not None
    lists_clips = is_manifest(data) and not urls.base_name(data).startswith("metadata")  # They may be in no tar.
    located = None if in_place or lists_clips else locate_tars(data, manifest, storage)
    dataset: Dataset
    if located is None or located.metadata is None:
        if caps["batch_tokens"]:
            raise ValueError("Counting the tokens of speech needs a tokenizer. Give a config, or use --batch-duration.")
        if lists_clips and manifest is not None:
            raise ValueError(f"{urls.shown(data)} is a manifest itself. With --manifest, name the tars.")
        rate = sample_rate or _own_rate(data, manifest, storage)
        dataset = AudioDataset(data, manifest, sample_rate=rate, on_error="skip", storage_options=storage_options)
    elif sample_rate or caps["batch_duration"]:
        raise ValueError(f"{urls.shown(data)} holds text, which has no sample rate or duration. Use --batch-tokens.")
    else:
        dataset = _text(located, located.metadata, storage_options)
    if dataset.engine_traits.whole_batches:
        if any(caps.values()):
            raise ValueError(f"Each sample of {urls.shown(data)} is a whole batch already. Give no size of batch.")
    elif not any(caps.values()):
        caps["batch_size"] = _BATCH_SIZE
    options: dict[str, Any] = caps
    return Loader(dataset, shuffle=True, rank=0, world_size=1, **options)


def _own_rate(data: str, manifest: str | None, storage: Storage) -> int:
    """The commonest among the first clips that open. Others might each need a shard to be fetched."""
    catalog = find_speech(data, manifest, storage, strict=False)
    rows, rates = catalog.rows(Selection(catalog.manifest)), Counter[int]()
    faults: list[Exception] = []
    with OpenFiles(remember_losses=True) as files:
        for row in range(min(len(rows), _MOST_TRIED)):
            if rates and row >= _FIRST_CLIPS:
                break
            try:
                with contextlib.closing(open_recording(rows.member(row, files))) as recording:
                    rates[recording.rate] += 1
            except DATA_FAULTS as error:
                faults.append(error)
    if faults and not rates:
        raise faults[0]
    return rates.most_common(1)[0][0]


def _text(located: Located, metadata: str, storage_options: Any) -> Dataset:
    """Pairs, or NeMo's pickled batches, as they are; any other text as windows."""
    kind = Metadata(metadata, located.storage).kind
    sides = () if kind else _pickled_sides(located)
    tokenizer = None if kind else SimpleNamespace(pad_id=0)  # Only our own metadata says what the padding is.
    files = located.paths, metadata
    if kind == "translation" or "tgt" in sides:
        return TarredTranslationDataset(*files, tokenizer, tokenizer, on_error="skip", storage_options=storage_options)
    if sides:
        return TarredSentenceDataset(*files, tokenizer, on_error="skip", storage_options=storage_options)
    return TarredL2RLanguageModelingDataset(*files, tokenizer, on_error="skip", storage_options=storage_options)


def _pickled_sides(located: Located) -> tuple[str, ...]:
    """The keys of the first member, if it is a batch and not a chunk of tokens."""
    with OpenFiles() as files:
        first = Members(located.shards, (".npy", *PICKLE_SUFFIXES), located.storage, strict=True).open(0, files)
        value = unpickle(first) if first.name.lower().endswith(PICKLE_SUFFIXES) else None
    return tuple(value) if isinstance(value, Mapping) else ()
