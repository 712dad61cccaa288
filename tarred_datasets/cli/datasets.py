"""From a command's arguments to a dataset."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from tarred_datasets.datasets.base import Dataset
    from tarred_datasets.loader.loader import Loader


def open_speech(shards: str, manifest: str | None, tokenizer: str | None, **options: Any) -> "Dataset":
    import tarred_datasets as td

    if manifest is None:
        manifest = os.path.join(
            shards if os.path.isdir(shards) else os.path.dirname(shards), "tarred_audio_manifest.json"
        )
        if not os.path.exists(manifest):
            raise click.UsageError(
                f"There is no {manifest!r}. Give a packed folder, or name the manifest with --manifest."
            )
    if tokenizer is None:
        return td.TarredAudioToCharDataset(shards, manifest, None, 16000, parser="base", **options)
    return td.TarredAudioToBPEDataset(shards, manifest, td.SentencePieceTokenizer(tokenizer), 16000, **options)


def open_config(
    path: str, section: str, overrides: Iterable[str], world_size: int
) -> tuple[dict[str, "Loader"], dict[str, str]]:
    """The section's loaders by name ("" if there is just one), and how each of its keys was understood."""
    from tarred_datasets.config.build import build
    from tarred_datasets.config.document import Document

    built, account = build(Document(path, overrides), section, None, None, 0, world_size)
    if built is None:
        raise click.UsageError(f"{section} of {path} names no data. Set it with an override.")
    return built if isinstance(built, dict) else {"": built}, account
