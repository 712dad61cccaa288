"""Train a small English to French model on the transcripts of the Asterisk prompts: a few hundred pairs.

apt-get install asterisk-core-sounds-en asterisk-core-sounds-fr
"""

import argparse
import tempfile
from pathlib import Path

import asterisk
import torch
from torch import Tensor, nn

import tarred_datasets as td

WIDTH, LONGEST = 64, 80


class Translator(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab_size, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.transformer = nn.Transformer(WIDTH, 4, 1, 1, 2 * WIDTH, batch_first=True)
        self.out = nn.Linear(WIDTH, vocab_size)

    def forward(self, src: Tensor, src_mask: Tensor, tgt: Tensor, tgt_mask: Tensor, labels: Tensor) -> Tensor:
        """The loss of each target token."""
        embedded = (self.tokens(ids) + self.places.weight[: ids.shape[1]] for ids in (src, tgt))
        future = nn.Transformer.generate_square_subsequent_mask(tgt.shape[1])
        hidden = self.transformer(
            *embedded, tgt_mask=future, src_key_padding_mask=src_mask == 0, memory_key_padding_mask=src_mask == 0
        )
        return nn.functional.cross_entropy(self.out(hidden[tgt_mask > 0]), labels[tgt_mask > 0], reduction="none")


def main(folder: Path, epochs: int) -> None:
    torch.manual_seed(0)
    english, french = asterisk.transcripts("en"), asterisk.transcripts("fr")
    distinct = {english[name]: french[name] for name in english if name in french}
    pairs = asterisk.write_manifest(folder / "pairs.jsonl", ({"src": en, "tgt": fr} for en, fr in distinct.items()))
    packed = td.pack_translation(pairs, pairs, folder / "tars", train_vocab_size=400, max_tokens=LONGEST)
    print(f"Packed {packed.samples} pairs; left out: {packed.filtered}")
    dataset = td.TarredTranslationDataset(packed.shards, packed.metadata, *packed.tokenizers, cache_dir=folder)
    train, held_out = (td.Loader(part, batch_tokens=600) for part in td.random_split(dataset, [0.9, 0.1]))

    model = Translator(packed.tokenizers[0].vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for epoch in range(1, epochs + 1):
        for batch in train:
            optimizer.zero_grad()
            model.train()(*batch).mean().backward()
            optimizer.step()
        print(f"epoch {epoch}  held-out loss {torch.cat([model.eval()(*batch) for batch in held_out]).mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().epochs)
