"""Tar-sharded PyTorch datasets for speech and NLP. The names listed here are public; the submodules are not."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from tarred_datasets.datasets.mix import Mix as Mix
    from tarred_datasets.datasets.speech_to_text import TarredAudioToBPEDataset as TarredAudioToBPEDataset
    from tarred_datasets.datasets.speech_to_text import TarredAudioToCharDataset as TarredAudioToCharDataset
    from tarred_datasets.datasets.split import random_split as random_split
    from tarred_datasets.errors import ConfigError as ConfigError
    from tarred_datasets.errors import DecodeError as DecodeError
    from tarred_datasets.errors import ManifestError as ManifestError
    from tarred_datasets.errors import ShardError as ShardError
    from tarred_datasets.errors import StateError as StateError
    from tarred_datasets.errors import TarredError as TarredError
    from tarred_datasets.loader.loader import Loader as Loader
    from tarred_datasets.manifest.transcripts import ASRAudioText as ASRAudioText
    from tarred_datasets.packing.speech import pack as pack
    from tarred_datasets.reader.views import unfold_views as unfold_views
    from tarred_datasets.text.tokenizers import AggregateTokenizer as AggregateTokenizer
    from tarred_datasets.text.tokenizers import SentencePieceTokenizer as SentencePieceTokenizer
    from tarred_datasets.trainers.lightning import ResumeCallback as ResumeCallback

# Each name is imported on first use, since torch alone takes seconds.
_MODULES = {
    "datasets.mix": ["Mix"],
    "datasets.speech_to_text": ["TarredAudioToBPEDataset", "TarredAudioToCharDataset"],
    "datasets.split": ["random_split"],
    "errors": ["ConfigError", "DecodeError", "ManifestError", "ShardError", "StateError", "TarredError"],
    "loader.loader": ["Loader"],
    "manifest.transcripts": ["ASRAudioText"],
    "packing.speech": ["pack"],
    "reader.views": ["unfold_views"],
    "text.tokenizers": ["AggregateTokenizer", "SentencePieceTokenizer"],
    "trainers.lightning": ["ResumeCallback"],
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
