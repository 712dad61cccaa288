"""Augmentors from configs, whose noise and impulse responses are read as a dataset's clips are."""

from typing import Any

from tarred_datasets.audio.augment.augmentor import build_augmentor
from tarred_datasets.audio.augment.bank import OpenClips
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.catalogs.opening import open_speech
from tarred_datasets.engine.rows import Rows
from tarred_datasets.formats.json_lines import ParseFunc
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.patterns import Paths


def process_augmentations(augmenter: Any, global_rank: int = 0, world_size: int = 1) -> Any:
    """Build an augmentor from a mapping of name to `prob` and options. None and ready objects pass through."""
    return build_augmentor(augmenter, clips_in(None), global_rank, world_size)


def augmentor_in(storage: Storage, config: Any) -> Any:
    """The same, with a dataset's cache and storage options."""
    return build_augmentor(config, clips_in(storage))


def clips_in(storage: Storage | None, parse_func: ParseFunc | None = None) -> OpenClips:
    def open_clips(manifest: Paths, tars: Paths | None, min_duration: float | None) -> Rows:
        catalog = open_speech(tars, manifest, storage or Storage(), strict=True, parse_func=parse_func)
        return catalog.rows(Selection(catalog.manifest, min_duration)).with_clips(())

    return open_clips
