"""A chain of perturbations, and how one is made from a config."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from tarred_datasets import arguments, plugins
from tarred_datasets.audio.augment import acoustics, codecs, level, tempo
from tarred_datasets.audio.augment.bank import OpenClips
from tarred_datasets.audio.augment.base import Drawing, Perturbation, checked_chance
from tarred_datasets.errors import ConfigError, ConfigKeyError, TarredError
from tarred_datasets.plan.hashing import Floats

_KINDS: dict[str, type] = {
    "gain": level.Gain,
    "impulse": acoustics.Impulse,
    "noise": acoustics.Noise,
    "noise_norm": acoustics.NoiseNorm,
    "random_segment": level.RandomSegment,
    "rir_noise_aug": acoustics.RirAndNoise,
    "shift": level.Shift,
    "silence": level.Silence,
    "speed": tempo.Speed,
    "time_stretch": tempo.TimeStretch,
    "transcode_aug": codecs.Transcode,
    "white_noise": level.WhiteNoise,
}
_PACKAGE = __name__.rpartition(".")[0]


class AudioAugmentor(Drawing):
    """A chain of perturbations, which are applied in order, each with its own chance.

    In a dataset, the draws follow from the seed, the epoch and the sample, so a resumed run gets the same ones.
    `td.process_augmentations` builds a chain from a config.

    Args:
        perturbations: Pairs of a chance from 0 to 1 and an object with a `perturb(segment)` method, as
            `td.register_perturbation` describes it.
        rng: A seed for choosing which are applied. It is used only outside a dataset.

    Example:
        ```python
        class Invert:
            def perturb(self, segment):
                segment._samples = -segment.samples

        speech = td.AudioDataset("data/train", sample_rate=16000, augmentor=td.AudioAugmentor([(0.5, Invert())]))
        ```
    """

    def __init__(self, perturbations: Iterable[tuple[float, Any]] | None = None, rng: int | None = None) -> None:
        super().__init__(rng)
        self.perturbations = list(perturbations or ())
        for chance, perturbation in self.perturbations:
            checked_chance(f"{type(perturbation).__name__}'s prob", chance)

    def perturb(self, segment: Any) -> None:
        """Apply the chain to one clip, in place.

        Args:
            segment: The clip, as a dataset passes it, or one of NeMo's `AudioSegment`s.
        """
        draws = self._generator(segment).random(len(self.perturbations))
        for draw, (chance, perturbation) in zip(draws, self.perturbations, strict=True):
            if draw < chance:
                perturbation.perturb(segment)

    def max_augmentation_length(self, length: Any) -> Any:
        """The most seconds that a clip can have afterwards. The Loader plans with it, so that `batch_duration` holds.

        Args:
            length: The clip's seconds before, as a number or an array.
        """
        for chance, perturbation in self.perturbations:
            if chance:
                changed = longest_after(perturbation, length)
                length = changed if chance == 1 else np.maximum(length, changed)
        return length


def is_built_in(augmentor: Any) -> bool:
    """Whether an augmentor or perturbation runs only this package's code, which draws from `segment.rng` alone."""
    perturb = getattr(getattr(augmentor, "perturb", None), "__func__", None)
    if perturb is AudioAugmentor.perturb:
        return all(is_built_in(perturbation) for _, perturbation in augmentor.perturbations)
    return perturb is Perturbation.perturb and type(augmentor).__module__.startswith(_PACKAGE)


def perturbations_of(augmentor: Any) -> Iterator[tuple[str, Any]]:
    """Each perturbation that may be applied, with its name in configs or else that of its class."""
    if getattr(getattr(augmentor, "perturb", None), "__func__", None) is AudioAugmentor.perturb:
        for chance, perturbation in augmentor.perturbations:
            yield from perturbations_of(perturbation) if chance else ()
    elif augmentor is not None:
        names = (name for name, kind in _KINDS.items() if kind is type(augmentor))
        yield next(names, type(augmentor).__name__), augmentor


def longest_after(perturbation: Any, seconds: Floats) -> Floats:
    """Ask an augmentor or perturbation how long it can make clips. One that does not say is taken to keep lengths."""
    declared = getattr(perturbation, "max_augmentation_length", lambda length: length)
    try:
        return np.broadcast_to(declared(seconds), np.shape(seconds))
    except (TypeError, ValueError):  # It was written for one number at a time.
        distinct, places = np.unique(seconds, return_inverse=True)
        return np.array([declared(length) for length in distinct.tolist()], float)[places]


def register_perturbation(name: str, perturbation: type) -> None:
    """Let augmentor configs name a perturbation of your own.

    Its `perturb(segment)` method changes the clip by editing or replacing `segment._samples`, a float32 array `[T]` or
    `[T, C]`. A segment also has `samples` (a copy), `sample_rate`, `orig_sr`, `duration` and `rms_db`. In a dataset,
    `segment.rng` is a NumPy generator that is keyed by the seed, the epoch and the sample.

    A perturbation that lengthens clips also needs `max_augmentation_length(length)`, which returns the most seconds
    that a clip of `length` seconds can have afterwards. Without it, a batch can exceed `batch_duration`.

    Args:
        name: Its name in configs.
        perturbation: The class. It is called with the options of the config's entry, except `prob`.

    Raises:
        ConfigError: If another class has the name already.

    Example:
        ```python
        class Clipping:
            def __init__(self, peak):
                self.peak = peak

            def perturb(self, segment):
                segment._samples = segment.samples.clip(-self.peak, self.peak)

        td.register_perturbation("clipping", Clipping)
        augmentor = td.process_augmentations({"clipping": {"prob": 0.1, "peak": 0.5}})
        ```
    """
    if not hasattr(perturbation, "perturb"):
        raise ValueError(f"perturbation must be a class with a perturb method, got {perturbation!r}")
    if _KINDS.setdefault(name, perturbation) is not perturbation:
        raise ConfigKeyError(f"A perturbation named {name!r} exists already. Choose another name.")


def perturbation_named(name: str) -> type | None:
    kind: type | None = _KINDS.get(name) or plugins.load("perturbations", name)
    return kind


def build_augmentor(config: Any, open_clips: OpenClips, global_rank: int = 0, world_size: int = 1) -> Any:
    """From a mapping of name to `prob` and options. None and ready objects pass through."""
    if not isinstance(config, Mapping):
        if config is None or hasattr(config, "perturb"):
            return config
        raise ValueError(f"augmentor must be a mapping, or an object with a perturb method, got {config!r}")
    ranks = {"global_rank": global_rank, "world_size": world_size}
    entries = ((name, options) for name, options in config.items() if options is not None)
    return AudioAugmentor(_build(name, options, open_clips, ranks) for name, options in entries)


def _build(name: str, given: Any, open_clips: OpenClips, ranks: dict[str, int]) -> tuple[float, Any]:
    if (kind := perturbation_named(name)) is None:
        known = [*_KINDS, *plugins.names("perturbations")]
        raise ConfigKeyError(f"There is no perturbation {name!r}. {arguments.nearest(name, known)}")
    if not isinstance(given, Mapping) or given.get("prob") is None:
        raise ConfigKeyError(f"The perturbation {name!r} has no 'prob'. Give the chance that it is applied, 0 to 1.")
    options = {key: value for key, value in given.items() if key != "prob"}
    make: Callable[..., Any] = kind
    if inspect.isclass(kind) and issubclass(kind, acoustics.Recorded):
        make = partial(make, open_clips)
    takes = inspect.signature(make).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values())
    if not takes_any and (unknown := sorted(options.keys() - takes.keys())):
        raise ConfigError(
            f"The perturbation {name!r} has no option {unknown[0]!r}. {arguments.nearest(unknown[0], takes)}"
        )
    try:
        return given["prob"], make(**{key: ranks[key] for key in ranks.keys() & takes.keys()} | options)
    except TarredError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(f"In the perturbation {name!r}, {error}.") from error
