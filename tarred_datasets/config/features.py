"""The `preprocessor` and `spec_augment` sections as feature modules."""

import inspect

from torch import nn

from tarred_datasets.audio.features.mel import AudioToMelSpectrogramPreprocessor
from tarred_datasets.audio.features.torchaudio_based import AudioToMFCCPreprocessor, SpectrogramAugmentation
from tarred_datasets.config.section import Keys, Section, names

_MODULES: dict[str, list[type[nn.Module]]] = {
    "preprocessor": [AudioToMelSpectrogramPreprocessor, AudioToMFCCPreprocessor],
    "spec_augment": [SpectrogramAugmentation],
}
_INERT = names("_target_ use_torchaudio stft_conv stft_exact_pad use_numba_spec_augment use_vectorized_spec_augment")


def feature_modules(model: Section) -> list[nn.Module]:
    if model.is_set("crop_or_pad_augment"):
        raise model.error("crop_or_pad_augment is not supported. Leave the features to the model, or remove it.")
    modules = []
    for key, kinds in _MODULES.items():
        if (section := model.child(key)) is None:
            continue
        target = str(section.get("_target_", kinds[0].__name__)).rpartition(".")[2]
        if (kind := next((kind for kind in kinds if kind.__name__ == target), None)) is None:
            raise section.error(
                f"{target} is not supported; {', '.join(kind.__name__ for kind in kinds)} can be built."
            )
        known = inspect.signature(kind).parameters
        section.check(Keys(known, _INERT))
        modules.append(kind(**{name: section.get(name) for name in section.keys if name in known}))
    if not modules:
        raise model.error("there is no preprocessor or spec_augment section to build features from.")
    return modules
