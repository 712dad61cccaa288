"""What every kind of section shares: the caller's arguments, our own options, and mixing."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tarred_datasets.config import mix_keys
from tarred_datasets.config.document import Document
from tarred_datasets.config.features import feature_modules
from tarred_datasets.config.section import Keys, Section, names
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.dataset import Dataset
from tarred_datasets.engine.loader.loader import Loader
from tarred_datasets.engine.mix import Mix
from tarred_datasets.errors import NothingLeft
from tarred_datasets.formats.tar_index import UncheckedStorage
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.urls import shown

D = TypeVar("D", bound=Dataset)

DATASET_KEYS = names("on_error max_errors cache_dir cache_size storage_options verify_checksums")
LOADER_KEYS = names(
    "batch_size batch_duration batch_tokens quadratic_duration bucket_duration_bins bucket_batch_size bucketing "
    "drop_last equal_steps order_ranks costliest_first num_workers pin_memory prefetch_factor persistent_workers "
    "multiprocessing_context timeout steps"
)
CONCAT_KEYS = names("concat_sampling_technique concat_sampling_temperature concat_sampling_probabilities")
COMMON = Keys(
    DATASET_KEYS | LOADER_KEYS | names("kind name seed shuffle defer_setup"),  # NeMo's model reads the last.
    names("val_loss_idx test_loss_idx val_dl_idx test_dl_idx embedding_dir"),
)


@dataclass(frozen=True)
class Request:
    document: Document
    section: Section
    training: bool
    tokenizer: Any = None
    labels: Any = None
    rank: int | None = None
    world_size: int | None = None
    transform: Callable[[Any, Context], Any] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    steps: int | None = None

    @property
    def model(self) -> Section:
        return self.document.model

    @property
    def storage(self) -> Storage:
        kind = Storage if self.section.get("verify_checksums", True) else UncheckedStorage
        return kind.of(self.section.given(DATASET_KEYS))

    @property
    def shuffle(self) -> bool:
        return bool(self.section.get("shuffle", self.training))

    def dataset_options(self) -> dict[str, Any]:
        options = self.section.given(DATASET_KEYS)
        seed = self.section.get("seed", 0)
        # Lhotse's "trng" and "randomized" ask for ranks that differ, which they do here under any seed.
        options["seed"] = 0 if seed in ("trng", "randomized") else seed
        if self.transform is not None:
            options["transform"] = self.transform
        return options

    def loader(self, dataset: Dataset, defaults: dict[str, Any] | None = None, **fixed: Any) -> Loader:
        """The section's keys beat `defaults`, `fixed` beats them, and the caller's arguments beat all."""
        written = self.section.given(LOADER_KEYS - fixed.keys())
        options: dict[str, Any] = {"shuffle": self.shuffle} | (defaults or {}) | written | fixed
        if self.steps is not None:
            options["steps"] = self.steps
        if self.collate_fn is not None:
            options["collate_fn"] = self.collate_fn
        if self.section.get("features"):
            options["features"] = [module.train(self.training) for module in feature_modules(self.model)]
        return Loader(dataset, rank=self.rank, world_size=self.world_size, **options)

    @property
    def steering(self) -> list[str]:
        """Those of the keys for a Mix that are set and count."""
        return sorted(self.section.given(mix_keys.STEERING)) if self.training else []

    @property
    def wants_mix(self) -> bool:
        """Whether even one source is to be a Mix."""
        return bool(self.steering) or self.section.get("source_names") is not None

    def refuse_mix_keys(self, remedy: str) -> None:
        """For a section that mixes nothing."""
        if self.training and self.wants_mix:
            key = [*self.steering, "source_names"][0]
            raise self.section.error(f"{key} is for a mix of sources, and this section has none. {remedy}")

    def mix(
        self,
        datasets: Sequence[Dataset | None],
        weights: Sequence[Any] | None = None,
        *,
        named: Sequence[str] | None = None,
        outermost: bool = False,
        **options: Any,
    ) -> Mix:
        """Mix the datasets that are not empty. Outside training, every sample is scored once, whatever the weights."""
        left = {place: dataset for place, dataset in enumerate(datasets) if dataset is not None}
        if not left:
            raise NothingLeft(f"In {self.section}, the filters leave no sample of any source. Loosen them.")
        kept = {place: named[place] if named else str(number) for number, place in enumerate(left)}
        sources = {kept[place]: dataset for place, dataset in left.items()} if named else list(left.values())
        if not self.training:
            return Mix(sources)
        if weights:
            # A weight that stands beside its manifest is still text if it was quoted, as the manifest is.
            numbers = [self.section.typed("weight", weight) for weight in weights]
            options["weights"] = [numbers[place] for place in left]
        if outermost:
            options = mix_keys.Steering(self.section, named, len(datasets), kept).applied_to(options)
        return Mix(sources, **options)

    def concat(self, datasets: Sequence[Dataset | None]) -> Mix:
        get = self.section.get
        technique = get("concat_sampling_technique", "temperature")
        probabilities = get("concat_sampling_probabilities")
        one_for_each = isinstance(probabilities, list) and len(probabilities) == len(datasets)
        if technique == "random" and not (one_for_each and abs(sum(probabilities) - 1) <= 1e-6):
            raise self.section.error(
                f"concat_sampling_probabilities must be {len(datasets)} numbers that sum to 1, got {probabilities!r}."
            )
        techniques: dict[str, dict[str, Any]] = {
            "temperature": {"temperature": get("concat_sampling_temperature", 5)},
            "random": {"weights": probabilities},
            "round-robin": {"round_robin": True},
        }
        if technique not in techniques:
            raise self.section.error(f"concat_sampling_technique must be one of {list(techniques)}, got {technique!r}.")
        for key, needs in (("concat_sampling_probabilities", "random"), ("concat_sampling_temperature", "temperature")):
            if technique != needs:
                self.section.pass_over([key], f"unless concat_sampling_technique is {needs}")
        options = techniques[technique] | {"seed": get("concat_sampling_seed")}
        if (scale := get("concat_sampling_scale", 1)) != 1:
            if "epoch_size" in self.steering:
                raise self.section.error("epoch_size and concat_sampling_scale both size the epoch. Remove one.")
            options["epoch_size"] = int(scale * sum(len(dataset) for dataset in datasets if dataset is not None))
        return self.mix(datasets, named=mix_keys.source_names(self.section, len(datasets)), outermost=True, **options)

    def name_each(self, paths: Sequence[Any]) -> list[str]:
        """Names for several validation sets: the section's `name` list, or else the files' own."""
        given = self.section.get("name")
        stems = [_stem(as_list(path)[0]) for path in paths]
        if isinstance(given, list) and len(given) == len(paths):
            stems = [str(name) for name in given]
        elif isinstance(given, list):
            warnings.warn(
                f"In {self.section}, name has {len(given)} entries for {len(paths)} sets, so they are named after "
                "their files. Give one name for each.",
                stacklevel=1,
            )
        while len(set(stems)) < len(stems):  # A numbered name may be another's own, as `dev_1` of `dev_1.json`.
            stems = [stem if stems.count(stem) == 1 else f"{stem}_{number}" for number, stem in enumerate(stems)]
        return stems


def paired(section: Section, first: str, second: str) -> list[tuple[Any, Any]]:
    """The entries of two parallel list keys. The second may be absent."""
    firsts, seconds = as_list(section.get(first)), section.get(second)
    seconds = [None] * len(firsts) if seconds is None else as_list(seconds)
    if len(firsts) != len(seconds):
        raise section.error(f"{first} has {len(firsts)} entries, but {second} has {len(seconds)}. They must pair up.")
    return list(zip(firsts, seconds, strict=True))


def unless_empty(make: Callable[..., D], *args: Any, **options: Any) -> D | None:
    """One of several sources, or None if the filters leave nothing of it."""
    try:
        return make(*args, **options)
    except NothingLeft as error:
        warnings.warn(f"A source is left out. {error}", stacklevel=2)
        return None


def _stem(path: Any) -> str:
    file_name = shown(path).replace("\\", "/").rpartition("/")[2]
    return file_name.partition(".")[0]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
