"""Pretrain a small character model from pickled token shards, made here of the English Asterisk transcripts.

apt-get install asterisk-core-sounds-en
"""

import argparse
import io
import pickle
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

import asterisk
import torch
from torch import nn

import tarred_datasets as td

BYTES = SimpleNamespace(pad_id=0)  # All that the dataset needs of a tokenizer.


def legacy_shards(folder: Path, texts: list[str]) -> td.TarredL2RLanguageModelingDataset:
    """Tars of pickled lists of token IDs, as older pipelines left them."""
    folder.mkdir()
    for shard in range(2):
        with tarfile.open(folder / f"text_{shard}.tar", "w") as tar:
            for chunk in range(shard, 4, 2):
                data, info = (
                    pickle.dumps(list("\n".join(texts[chunk::4]).encode())),
                    tarfile.TarInfo(f"chunk_{chunk}.pkl"),
                )
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    (folder / "metadata.json").write_text('{"num_chunks": 4}')
    return td.TarredL2RLanguageModelingDataset(folder, folder / "metadata.json", BYTES, 64, 32, cache_dir=folder)


def main(folder: Path, epochs: int) -> None:
    torch.manual_seed(0)
    texts = list(dict.fromkeys(asterisk.transcripts("en").values()))
    train = td.Loader(legacy_shards(folder / "train", [text for n, text in enumerate(texts) if n % 9]), batch_size=16)
    held_out = td.Loader(legacy_shards(folder / "valid", texts[::9]), batch_size=256)
    embed, recur, predict = model = nn.ModuleList(
        [nn.Embedding(256, 48), nn.GRU(48, 128, batch_first=True), nn.Linear(128, 256)]
    )
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)

    def loss(ids: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(predict(recur(embed(ids))[0])[mask > 0], labels[mask > 0])

    for epoch in range(1, epochs + 1):
        for batch in train:
            optimizer.zero_grad()
            loss(*batch).backward()
            optimizer.step()
        print(f"epoch {epoch}  held-out loss {sum(loss(*batch).item() for batch in held_out) / len(held_out):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().epochs)
