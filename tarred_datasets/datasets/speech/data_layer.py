"""NeMo 0.11's holder of a tarred speech-to-text dataset."""

from collections.abc import Iterable
from typing import Any, Unpack

import torch.distributed as dist

from tarred_datasets.datasets.speech.base import SpeechOptions
from tarred_datasets.datasets.speech.to_text import TarredAudioToCharDataset
from tarred_datasets.storage.patterns import Paths


class TarredAudioToTextDataLayer:
    """NeMo 0.11's data layer: it holds a `td.TarredAudioToCharDataset` and its collation.

    If `torch.distributed` is initialised when the layer is built, the dataset is split over its ranks. `len(layer)` is
    the number of samples over all ranks. New code can use the dataset directly.

    Args:
        batch_size: Only kept as an attribute, for the loader that you build.
        pad_id: The ID that pads the tokens of a batch. None stands for 0.
        normalize_transcripts: Normalise the text as English. False leaves it as it is, capitals included.
        trim_silence: The layer's name for `trim`.
        num_workers: Only kept as an attribute, for the loader that you build.
        **options: These, and all other arguments, are as for `td.TarredAudioToCharDataset`.

    Attributes:
        dataset: The `td.TarredAudioToCharDataset`.
        collate_fn: The dataset's collation, which gives audio, its lengths, tokens and their lengths.
        output_ports: The names of those four fields, with their axes.
        data_iterator: Always None, which tells NeMo 0.11 to build a loader from `dataset`.

    Example:
        ```python
        tars, manifest = "data/train/audio_{0..3}.tar", "data/train/tarred_audio_manifest.json"
        layer = td.TarredAudioToTextDataLayer(tars, manifest, list(" abcdefghijklmnopqrstuvwxyz'"), batch_size=32)
        loader = torch.utils.data.DataLoader(layer.dataset, layer.batch_size, collate_fn=layer.collate_fn)
        ```
    """

    data_iterator = None

    def __init__(
        self,
        audio_tar_filepaths: Paths,
        manifest_filepath: Paths,
        labels: Iterable[str],
        batch_size: int,
        sample_rate: int = 16000,
        int_values: bool = False,
        bos_id: int | None = None,
        eos_id: int | None = None,
        pad_id: int | None = None,
        min_duration: float | None = 0.1,
        max_duration: float | None = None,
        normalize_transcripts: bool = True,
        trim_silence: bool = False,
        shuffle_n: int = 0,
        num_workers: int = 0,
        augmentor: Any = None,
        **options: Unpack[SpeechOptions],
    ) -> None:
        distributed = dist.is_available() and dist.is_initialized()
        self.dataset = TarredAudioToCharDataset(
            audio_tar_filepaths,
            manifest_filepath,
            labels,
            sample_rate,
            int_values,
            augmentor,
            shuffle_n,
            min_duration,
            max_duration,
            normalize=normalize_transcripts,
            trim=trim_silence,
            bos_id=bos_id,
            eos_id=eos_id,
            pad_id=pad_id or 0,
            global_rank=dist.get_rank() if distributed else 0,
            world_size=dist.get_world_size() if distributed else 0,
            **options,
        )
        self.batch_size, self.num_workers = batch_size, num_workers
        self.collate_fn = self.dataset.collate_fn
        self.collection, self.featurizer = self.dataset.collection, self.dataset.featurizer
        self.output_ports = {
            "audio_signal": ("B", "T"),
            "a_sig_length": ("B",),
            "transcripts": ("B", "T"),
            "transcript_length": ("B",),
        }

    def __len__(self) -> int:
        return len(self.dataset)
