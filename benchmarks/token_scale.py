"""A rank's time and memory to its first batch of 10 trillion packed tokens on 1,024 ranks."""

import argparse
import dataclasses
import functools
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import token_corpora
from startup import measured
from timing import describe_machine, header, isolated, quieten, row
from token_corpora import BATCH, LENGTH

import tarred_datasets as td
from tarred_datasets.formats.stored_index import FOLDER as INDEXES
from tarred_datasets.formats.tar_index import index_of
from tarred_datasets.packing.text.metadata import TarFacts, metadata_files
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import describe

CACHE = token_corpora.FOLDER / "scale_cache"
RANKS = 1024
FEW_RANKS = 64  # A change of length takes time for each old rank.


def linked_pack(scratch: Path, tokens: int) -> Path:
    """A pack whose tars, with their stored indexes, are all hard links to one real tar of 200 million tokens.

    To a backup it would look like 20 TB, so it is not kept.
    """
    source, folder = scratch / "one_tar", scratch / "linked"
    td.pack_text(token_corpora.documents(), source, shard_tokens=1 << 40, progress=False)
    (tar,), (index,) = source.glob("*.tar"), (source / INDEXES).iterdir()
    (folder / INDEXES).mkdir(parents=True)
    one = TarFacts.read(index_of(describe(str(tar)), Storage()), "text")
    tars = [dataclasses.replace(one, name=f"tokens_{number:06}.tar") for number in range(tokens // one.tokens + 1)]
    for own in tars:
        (folder / own.name).hardlink_to(tar)
        (folder / INDEXES / index.name.replace(tar.name, own.name)).hardlink_to(index)
    for name, content in metadata_files("text", {}, tars).items():
        (folder / name).write_bytes(content)
    return folder


def loader(folder: Path, packing: str, ranks: int = RANKS, length: int = LENGTH) -> td.Loader:
    dataset = td.TokenDataset(folder, length, packing=packing, cache_dir=CACHE)
    return td.Loader(dataset, batch_size=BATCH, rank=ranks - 1, world_size=ranks)


def first_batch(make: Callable[..., td.Loader], state: dict | None = None, **changes: int) -> object:
    made = make(**changes)
    if state:
        made.load_state_dict(state)
    batches = iter(made)
    return batches, next(batches), made.state_dict()


def late_state(make: Callable[..., td.Loader]) -> dict[str, Any]:
    made = make()
    made.skip(int(0.9 * len(made)))
    return made.state_dict()


def show(name: str, work: Callable[[], Any]) -> None:
    seconds, held, peak = isolated(lambda: measured(work))
    row(name, f"{seconds:.2f}", held, peak)


def starts(folder: Path, packing: str) -> None:
    make = functools.partial(loader, folder, packing)
    start = functools.partial(first_batch, make)
    shutil.rmtree(CACHE, ignore_errors=True)
    show(f"{packing}: first batch, nothing cached", start)
    show(f"{packing}: first batch", start)
    state = isolated(functools.partial(late_state, make))
    show(f"{packing}: resumed at 90%", functools.partial(start, state))
    show(f"{packing}: resumed at 90% on 768 ranks", functools.partial(start, state, ranks=768))
    state = isolated(functools.partial(late_state, functools.partial(make, ranks=FEW_RANKS)))
    longer = functools.partial(start, state, ranks=FEW_RANKS, length=32768)
    show(f"{packing}: resumed at 90% at length 32,768, on {FEW_RANKS} ranks", longer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=float, default=1e13)
    parser.add_argument("--packings", nargs="+", default=["concat", "documents"])
    options = parser.parse_args()
    quieten()
    describe_machine(["pyarrow"])
    for name in td.__all__:  # Nothing is charged for imports.
        getattr(td, name)
    pa.array([0])  # It imports pandas, where that is installed.
    with tempfile.TemporaryDirectory() as scratch:
        pack = isolated(functools.partial(linked_pack, Path(scratch), int(options.tokens)))
        content = json.loads((pack / "metadata.json").read_text())
        title = f"{content['num_text']:,} tokens in {len(content['tar_files']):,} tars"
        header(title, "Seconds", "Private MB held", "Peak resident MB")
        for packing in options.packings:
            starts(pack, packing)
