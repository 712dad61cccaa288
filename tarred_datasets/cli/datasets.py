"""From a command's arguments to a dataset."""

import os
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from tarred_datasets.datasets.base import Dataset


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
