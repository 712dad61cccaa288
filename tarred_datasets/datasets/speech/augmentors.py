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
    """Build an augmentor from a config in NeMo's form. A dataset's `augmentor` also takes the config directly.

    The entries are applied in order, each with its own chance. In a dataset, the draws follow from the seed, the epoch
    and the sample, so a resumed run hears the same noise.

    Args:
        augmenter: A mapping from the name of each perturbation to its options, which must include `prob`, the chance
            from 0 to 1 that it is applied. An entry of None is left out. The built-in names are `speed`,
            `time_stretch`, `gain`, `shift`, `white_noise`, `silence`, `random_segment`, `noise`, `noise_norm`,
            `impulse`, `rir_noise_aug` and `transcode_aug`, with NeMo's options. `td.register_perturbation` adds others.
        global_rank: Passed to each perturbation whose class takes an argument of this name. The built-in ones draw from
            all of their noise on every rank.
        world_size: Passed on in the same way.

    Returns:
        A `td.AudioAugmentor`. If `augmenter` is None or already has a `perturb` method, it is returned as it is.

    Raises:
        ConfigError: If a name or an option is unknown, an option has a bad value, or an entry has no `prob`.

    Example:
        ```python
        augmentor = td.process_augmentations(
            {"speed": {"prob": 0.5, "min_speed_rate": 0.9, "max_speed_rate": 1.1}, "white_noise": {"prob": 0.2}}
        )
        speech = td.AudioDataset("data/train", sample_rate=16000, augmentor=augmentor)
        ```
    """
    return build_augmentor(augmenter, clips_in(None), global_rank, world_size)


def augmentor_in(storage: Storage, config: Any) -> Any:
    """The same, with a dataset's cache and storage options."""
    return build_augmentor(config, clips_in(storage))


def clips_in(storage: Storage | None, parse_func: ParseFunc | None = None) -> OpenClips:
    def open_clips(manifest: Paths, tars: Paths | None, min_duration: float | None) -> Rows:
        catalog = open_speech(tars, manifest, storage or Storage(), strict=True, parse_func=parse_func)
        return catalog.rows(Selection(catalog.manifest, min_duration)).with_clips(())

    return open_clips
