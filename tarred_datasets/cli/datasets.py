"""From a command's arguments to a dataset."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

if TYPE_CHECKING:
    from tarred_datasets.engine.dataset import Dataset
    from tarred_datasets.engine.loader.loader import Loader
    from tarred_datasets.tools.in_place import Found


def dataset_or_config(command: Callable[..., None]) -> Callable[..., None]:
    section = click.option("--section", default="train_ds", show_default=True, help="Of a config.")
    return click.argument("dataset")(click.argument("overrides", nargs=-1)(section(command)))


def names_config(dataset: str, section: str, overrides: Sequence[str], options: Iterable[str]) -> bool:
    """Whether `dataset` is a config. Only a config takes overrides, and it takes them in place of `options`."""
    if not dataset.lower().endswith((".yaml", ".yml", ".nemo")):
        if overrides:
            raise click.UsageError(f"Overrides such as {overrides[0]!r} need a config. Quote a pattern of tars.")
        return False
    context = click.get_current_context()
    if given := [name for name in options if context.get_parameter_source(name) is ParameterSource.COMMANDLINE]:
        raise click.UsageError(f"With a config, give {given[0]} as an override, such as {section}.{given[0]}=...")
    return True


def find_dataset(dataset: str, manifest: Any, storage_options: Any, cache_dir: str | None = None) -> "Found":
    from tarred_datasets.storage.access import Storage
    from tarred_datasets.tools.in_place import find

    return find(dataset, manifest, Storage(cache_dir, storage_options))


def open_speech(dataset: str, manifest: str | None, tokenizer: str | None, **options: Any) -> "Dataset":
    from tarred_datasets.datasets.speech.to_text import TarredAudioToBPEDataset, TarredAudioToCharDataset
    from tarred_datasets.text.tokenizers import SentencePieceTokenizer
    from tarred_datasets.tools.in_place import InPlace

    located = find_dataset(dataset, manifest, options["storage_options"])
    if not isinstance(located, InPlace) and located.metadata is not None:
        raise click.UsageError(f"{dataset} holds text. Give the config that loads it, or --length for token files.")
    files = (dataset, manifest) if isinstance(located, InPlace) else (located.paths, located.manifests)
    if tokenizer is None:
        return TarredAudioToCharDataset(*files, None, 16000, parser="base", **options)
    return TarredAudioToBPEDataset(*files, SentencePieceTokenizer(tokenizer), 16000, **options)


def open_tokens(dataset: str, **options: Any) -> "Dataset":
    from tarred_datasets.datasets.tokens.causal import TokenDataset

    return TokenDataset(dataset, **options)


def open_config(
    path: str, section: str, overrides: Iterable[str], world_size: int, steps: int | None = None
) -> tuple[dict[str, "Loader"], dict[str, str]]:
    """The section's loaders by name ("" if there is just one), and how each of its keys was understood."""
    from tarred_datasets.config.build import build
    from tarred_datasets.config.document import Document

    built, account = build(Document(path, overrides), section, rank=0, world_size=world_size, steps=steps)
    if built is None:
        raise click.UsageError(f"{section} of {path} names no data. Set it with an override.")
    return built if isinstance(built, dict) else {"": built}, account
