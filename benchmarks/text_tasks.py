"""Text shards beside WebDataset making the same tensors, and how tightly batches and rows are filled."""

import io
import itertools
import pickle
import shutil
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import webdataset
from corpora import HOME
from timing import Epoch, describe_machine, header, isolated, quieten, race, row
from torch.utils.data import DataLoader

import tarred_datasets as td

FOLDER = HOME / "text"
WINDOW, BATCH = 512, 32


class Numbers:
    """The corpora are written as token IDs."""

    pad_id, bos_id, eos_id = 0, 2, 3

    def text_to_ids(self, text: str) -> list[int]:
        return [int(word) for word in text.split() if word.isdecimal()]


def build() -> None:
    rng = np.random.default_rng(0)

    def write(name: str, lengths: np.ndarray) -> str:
        lines = (" ".join(map(str, rng.integers(4, 32000, int(length)).tolist())) for length in lengths.clip(1))
        (FOLDER / name).write_text("\n".join(lines))
        return str(FOLDER / name)

    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    source = rng.lognormal(3.0, 0.6, 100_000).clip(1, 250)
    sides = write("src", source), write("tgt", source * rng.lognormal(0.1, 0.15, len(source)))
    td.pack_translation(*sides, FOLDER / "pairs", tokenizer=Numbers())
    td.pack_translation(
        *([side] * 4 for side in sides),
        FOLDER / "batches",
        tokenizer=Numbers(),
        nemo_layout=True,
        num_batches_per_tarfile=100,
    )
    td.pack_text(write("documents.txt", rng.lognormal(5.8, 1.0, 20_000)), FOLDER / "documents", tokenizer=Numbers())
    td.pack_text([sides[0]] * 8, FOLDER / "chunks", tokenizer=Numbers(), nemo_layout=True, num_shards=8)
    (FOLDER / "done").touch()


def tars(name: str) -> list[str]:
    return sorted(map(str, (FOLDER / name).glob("*.tar")))


def our_batches(workers: int) -> Epoch:
    dataset = td.TarredTranslationDataset(None, FOLDER / "batches/metadata.tokens.16000.json", Numbers(), Numbers())
    return td.Loader(dataset, num_workers=workers, persistent_workers=True).__iter__


def their_batches(workers: int) -> Epoch:
    def decode(sample: dict) -> tuple[np.ndarray, ...]:
        batch = pickle.loads(sample["pkl"])
        source, target = batch["src"], batch["tgt"][:, :-1]
        return source, (source != 0).astype(np.int32), target, (target != 0).astype(np.int32), batch["tgt"][:, 1:]

    dataset = webdataset.WebDataset(tars("batches"), shardshuffle=100).shuffle(100).map(decode)
    return DataLoader(dataset, None, num_workers=workers, persistent_workers=workers > 0).__iter__


def our_windows(workers: int) -> Epoch:
    dataset = td.TarredL2RLanguageModelingDataset(tars("chunks"), FOLDER / "chunks/metadata.json", Numbers(), WINDOW)
    return td.Loader(dataset, batch_size=BATCH, num_workers=workers, persistent_workers=True).__iter__


def their_windows(workers: int) -> Epoch:
    def windows(samples: Iterable[dict]) -> Iterator[tuple[np.ndarray, ...]]:
        for sample in samples:
            tokens = np.load(io.BytesIO(sample["npy"]))
            for start in range(0, len(tokens) - WINDOW, WINDOW):
                ids = tokens[start : start + WINDOW]
                yield ids, (ids != 0).astype(np.float32), tokens[start + 1 : start + 1 + WINDOW]

    dataset = webdataset.WebDataset(tars("chunks"), shardshuffle=100).compose(windows).shuffle(2048).batched(BATCH)
    return DataLoader(dataset, None, num_workers=workers, persistent_workers=workers > 0).__iter__


def thousands(batch: Any) -> float:
    """Touch each tensor, and count the tokens of the first."""
    for tensor in batch:
        tensor[-1, -1].item()
    return batch[0].numel() / 1000


def checksums(batches: Iterable[Any]) -> list[list[int]]:
    rows = (zip(*(field.numpy() for field in batch), strict=True) for batch in batches)
    return sorted([zlib.crc32(field.tobytes()) for field in fields] for fields in itertools.chain.from_iterable(rows))


def fill() -> None:
    pairs = td.TarredTranslationDataset(None, FOLDER / "pairs/metadata.json", Numbers(), Numbers())
    for cap in (4000, 8000, 16000):
        masks = [mask for batch in td.Loader(pairs, batch_tokens=cap) for mask in batch[1::2]]
        padded = sum(mask.numel() for mask in masks)
        padding, used = 1 - sum(int(mask.sum()) for mask in masks) / padded, padded / (cap * len(masks) / 2)
        print(f"{len(pairs):,} pairs at batch_tokens={cap}: {padding:.2%} padding, {used:.0%} of the cap used")
    for width in (512, 2048, 8192):
        documents = td.TarredDocumentDataset(None, FOLDER / "documents/metadata.json", Numbers(), width)
        filled = torch.cat([batch[1].mean(1) for batch in td.Loader(documents, batch_size=64)]).mean()
        print(f"Documents in rows of {width}: {filled:.2%} filled")


if __name__ == "__main__":
    quieten()
    describe_machine(["torch", "webdataset"])
    if not (FOLDER / "done").exists():
        isolated(build)
    header("Thousand tokens per second", "Workers", "WebDataset", "Ours", "Ratio", "Ratio per CPU s")
    tasks = {"Pickled batches": (our_batches, their_batches), "512-token windows": (our_windows, their_windows)}
    for (name, makers), workers in itertools.product(tasks.items(), (0, 2)):
        ours, theirs = race([partial(make, workers) for make in makers], checksums, thousands)
        assert ours.evidence == theirs.evidence, name
        row(
            name,
            workers,
            theirs.wall,
            ours.wall,
            f"**{ours.wall / theirs.wall:.1f}x**",
            f"{ours.cpu / theirs.cpu:.1f}x",
        )
    print()
    fill()
