"""Tar-sharded PyTorch datasets for speech and NLP.

Pack your data once, open it as a dataset, and give that to a `Loader`. The ranks together see each sample once an
epoch, in equally many steps, and a run resumes in mid-epoch on any number of processes.

- To pack: `pack` for speech, and `pack_text` and `pack_translation` for text.
- To read: `AudioDataset` for speech, `TokenDataset` for language models and `TranslationDataset` for pairs. Classes
  with NeMo's names, such as `TarredAudioToBPEDataset`, take NeMo's arguments. `TarredDataset` describes the options
  that all of them share.
- To train: `Loader` and `Mix`, or `from_config` for a NeMo config. `attach_to_trainer`, `attach_to_nemo`, `DataModule`
  and `ResumeCallback` connect them to trainers.
- To extend: `Catalog` for a format of your own, and `TarredDataset` for a kind of batch.

The names that this module gives are public. Its submodules are not.

Example:
    ```python
    import tarred_datasets as td

    td.pack("train.json", "data/train", num_shards=4)
    dataset = td.AudioDataset("data/train", sample_rate=16000)
    for batch in td.Loader(dataset, batch_duration=60, shuffle=True):
        print(batch["audio"].shape, batch["audio_lengths"])
    ```
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from tarred_datasets.audio.augment.augmentor import AudioAugmentor as AudioAugmentor
    from tarred_datasets.audio.augment.augmentor import register_perturbation as register_perturbation
    from tarred_datasets.audio.features.mel import (
        AudioToMelSpectrogramPreprocessor as AudioToMelSpectrogramPreprocessor,
    )
    from tarred_datasets.audio.features.torchaudio_based import AudioToMFCCPreprocessor as AudioToMFCCPreprocessor
    from tarred_datasets.audio.features.torchaudio_based import KaldiFbank as KaldiFbank
    from tarred_datasets.audio.features.torchaudio_based import SpectrogramAugmentation as SpectrogramAugmentation
    from tarred_datasets.audio.features.whisper import WhisperLogMel as WhisperLogMel
    from tarred_datasets.catalogs.nemo.audio_text import ASRAudioText as ASRAudioText
    from tarred_datasets.catalogs.nemo.labels import ASRSpeechLabel as ASRSpeechLabel
    from tarred_datasets.config.build import features_from_config as features_from_config
    from tarred_datasets.config.build import from_config as from_config
    from tarred_datasets.datasets.arrays import TarredArrayDataset as TarredArrayDataset
    from tarred_datasets.datasets.base import TarredDataset as TarredDataset
    from tarred_datasets.datasets.samples import TarredSampleDataset as TarredSampleDataset
    from tarred_datasets.datasets.speech.audio import AudioDataset as AudioDataset
    from tarred_datasets.datasets.speech.augmentors import process_augmentations as process_augmentations
    from tarred_datasets.datasets.speech.data_layer import TarredAudioToTextDataLayer as TarredAudioToTextDataLayer
    from tarred_datasets.datasets.speech.featurizer import WaveformFeaturizer as WaveformFeaturizer
    from tarred_datasets.datasets.speech.noise import AugmentationDataset as AugmentationDataset
    from tarred_datasets.datasets.speech.to_label import (
        TarredAudioToClassificationLabelDataset as TarredAudioToClassificationLabelDataset,
    )
    from tarred_datasets.datasets.speech.to_label import (
        TarredAudioToMultiLabelDataset as TarredAudioToMultiLabelDataset,
    )
    from tarred_datasets.datasets.speech.to_label import (
        TarredAudioToSpeechLabelDataset as TarredAudioToSpeechLabelDataset,
    )
    from tarred_datasets.datasets.speech.to_text import TarredAudioToBPEDataset as TarredAudioToBPEDataset
    from tarred_datasets.datasets.speech.to_text import TarredAudioToCharDataset as TarredAudioToCharDataset
    from tarred_datasets.datasets.tokens.causal import TokenDataset as TokenDataset
    from tarred_datasets.datasets.tokens.documents import TarredDocumentDataset as TarredDocumentDataset
    from tarred_datasets.datasets.tokens.sentences import TarredSentenceDataset as TarredSentenceDataset
    from tarred_datasets.datasets.tokens.sentences import TarredTranslationDataset as TarredTranslationDataset
    from tarred_datasets.datasets.tokens.translation import TranslationDataset as TranslationDataset
    from tarred_datasets.datasets.tokens.windows import (
        TarredL2RLanguageModelingDataset as TarredL2RLanguageModelingDataset,
    )
    from tarred_datasets.engine.catalog import Catalog as Catalog
    from tarred_datasets.engine.collation.padding import pad as pad
    from tarred_datasets.engine.collation.views import unfold_views as unfold_views
    from tarred_datasets.engine.growing import watch as watch
    from tarred_datasets.engine.loader.loader import Loader as Loader
    from tarred_datasets.engine.mix import Mix as Mix
    from tarred_datasets.engine.split import random_split as random_split
    from tarred_datasets.errors import ConfigError as ConfigError
    from tarred_datasets.errors import DecodeError as DecodeError
    from tarred_datasets.errors import ManifestError as ManifestError
    from tarred_datasets.errors import ShardError as ShardError
    from tarred_datasets.errors import StateError as StateError
    from tarred_datasets.errors import TarredError as TarredError
    from tarred_datasets.packing.download import download as download
    from tarred_datasets.packing.speech.packer import pack as pack
    from tarred_datasets.packing.text.packer import pack_text as pack_text
    from tarred_datasets.packing.text.packer import pack_translation as pack_translation
    from tarred_datasets.text.huggingface import HuggingFaceTokenizer as HuggingFaceTokenizer
    from tarred_datasets.text.tokenizers import AggregateTokenizer as AggregateTokenizer
    from tarred_datasets.text.tokenizers import SentencePieceTokenizer as SentencePieceTokenizer
    from tarred_datasets.trainers.hugging_face.attach import attach_to_trainer as attach_to_trainer
    from tarred_datasets.trainers.lightning import DataModule as DataModule
    from tarred_datasets.trainers.lightning import ResumeCallback as ResumeCallback
    from tarred_datasets.trainers.nemo import attach_to_nemo as attach_to_nemo

# Each name is imported on first use, since torch alone takes seconds.
_MODULES = {
    "audio.augment.augmentor": ["AudioAugmentor", "register_perturbation"],
    "audio.features.mel": ["AudioToMelSpectrogramPreprocessor"],
    "audio.features.torchaudio_based": ["AudioToMFCCPreprocessor", "KaldiFbank", "SpectrogramAugmentation"],
    "audio.features.whisper": ["WhisperLogMel"],
    "datasets.speech.featurizer": ["WaveformFeaturizer"],
    "config.build": ["features_from_config", "from_config"],
    "datasets.arrays": ["TarredArrayDataset"],
    "datasets.base": ["TarredDataset"],
    "datasets.speech.audio": ["AudioDataset"],
    "datasets.speech.augmentors": ["process_augmentations"],
    "datasets.tokens.causal": ["TokenDataset"],
    "engine.catalog": ["Catalog"],
    "datasets.speech.data_layer": ["TarredAudioToTextDataLayer"],
    "datasets.tokens.documents": ["TarredDocumentDataset"],
    "engine.mix": ["Mix"],
    "datasets.speech.noise": ["AugmentationDataset"],
    "datasets.samples": ["TarredSampleDataset"],
    "datasets.tokens.sentences": ["TarredSentenceDataset", "TarredTranslationDataset"],
    "datasets.speech.to_label": [
        "TarredAudioToClassificationLabelDataset",
        "TarredAudioToMultiLabelDataset",
        "TarredAudioToSpeechLabelDataset",
    ],
    "datasets.speech.to_text": ["TarredAudioToBPEDataset", "TarredAudioToCharDataset"],
    "engine.split": ["random_split"],
    "datasets.tokens.translation": ["TranslationDataset"],
    "datasets.tokens.windows": ["TarredL2RLanguageModelingDataset"],
    "errors": ["ConfigError", "DecodeError", "ManifestError", "ShardError", "StateError", "TarredError"],
    "engine.loader.loader": ["Loader"],
    "engine.growing": ["watch"],
    "catalogs.nemo.labels": ["ASRSpeechLabel"],
    "catalogs.nemo.audio_text": ["ASRAudioText"],
    "packing.speech.packer": ["pack"],
    "packing.text.packer": ["pack_text", "pack_translation"],
    "engine.collation.padding": ["pad"],
    "engine.collation.views": ["unfold_views"],
    "packing.download": ["download"],
    "text.huggingface": ["HuggingFaceTokenizer"],
    "text.tokenizers": ["AggregateTokenizer", "SentencePieceTokenizer"],
    "trainers.hugging_face.attach": ["attach_to_trainer"],
    "trainers.lightning": ["DataModule", "ResumeCallback"],
    "trainers.nemo": ["attach_to_nemo"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(
        name for name, module in _HOMES.items() if not module.startswith("trainers.")
    )  # Those need extras.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
