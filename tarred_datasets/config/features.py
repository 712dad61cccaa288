"""The `preprocessor`, `crop_or_pad_augment` and `spec_augment` sections as feature modules."""

from torch import nn

from tarred_datasets.audio.features.cropping import CropOrPadSpectrogramAugmentation
from tarred_datasets.audio.features.mel import AudioToMelSpectrogramPreprocessor
from tarred_datasets.audio.features.torchaudio_based import AudioToMFCCPreprocessor, SpectrogramAugmentation
from tarred_datasets.config.section import Section, names
from tarred_datasets.config.targets import built_from

# In the order in which NeMo's models apply them.
_MODULES: dict[str, list[type[nn.Module]]] = {
    "preprocessor": [AudioToMelSpectrogramPreprocessor, AudioToMFCCPreprocessor],
    "crop_or_pad_augment": [CropOrPadSpectrogramAugmentation],
    "spec_augment": [SpectrogramAugmentation],
}
_INERT = names("use_torchaudio stft_conv stft_exact_pad use_numba_spec_augment use_vectorized_spec_augment")


def feature_modules(model: Section) -> list[nn.Module]:
    modules = [
        built_from(section, classes, _INERT) for key, classes in _MODULES.items() if (section := model.child(key))
    ]
    if not modules:
        raise model.error("there is no preprocessor or spec_augment section to build features from.")
    return modules
