"""Pack the sample corpus, train a small CTC model from the tars, and watch its transcripts improve."""

import argparse
import itertools
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

import tarred_datasets as td

CORPUS = Path(__file__).parent.parent / "manifests/speech"
LABELS = list(" abcdefghijklmnopqrstuvwxyz'")
BLANK = len(LABELS)


class Recogniser(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(64, width, 5, stride=3, padding=2), nn.BatchNorm1d(width), nn.ReLU())
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv1d(width, width, 5, padding=2), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1))
            for _ in range(4)
        )
        self.out = nn.Conv1d(width, BLANK + 1, 1)

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        spectrum = torch.stft(audio, 320, 160, window=torch.hann_window(320), return_complex=True)
        hidden = self.front(nn.functional.avg_pool2d(spectrum[:, :128].abs(), (2, 1)).add(1e-3).log())
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.out(hidden).permute(2, 0, 1).log_softmax(-1), (lengths // 160 + 2) // 3


def spell(ids: list[int]) -> str:
    return "".join(LABELS[index] for index in ids if index != BLANK)


@torch.no_grad()
def show(model: Recogniser, held_out: td.Loader) -> None:
    audio, audio_lengths, tokens, token_lengths = next(iter(held_out))
    scores, frames = model.eval()(audio, audio_lengths)
    for row in range(len(audio)):
        heard = spell([index for index, _ in itertools.groupby(scores[: frames[row], row].argmax(-1).tolist())])
        print(f"    {spell(tokens[row, : token_lengths[row]].tolist()):40} -> {heard!r}")


def main(epochs: int, folder: Path) -> None:
    torch.manual_seed(0)
    datasets = {}
    for split, shards in (("train", 8), ("valid", 1)):
        packed = td.pack(CORPUS / f"{split}.json", folder / split, shards, shuffle=True)
        print(f"Packed {packed.samples} synthetic {split} clips into {shards} tar(s).")
        datasets[split] = td.TarredAudioToCharDataset(packed.shards, packed.manifest, LABELS, 16000, cache_dir=folder)
    train = td.Loader(datasets["train"], batch_size=8, shuffle=True)
    held_out = td.Loader(datasets["valid"], batch_size=3)
    print("The transcripts are of held-out clips: sentences that training has only in other voices.")

    model = Recogniser()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=epochs * len(train))
    for epoch in range(1, epochs + 1):
        model.train()
        total = 0.0
        for audio, audio_lengths, tokens, token_lengths in train:
            scores, frames = model(audio, audio_lengths)
            loss = nn.functional.ctc_loss(scores, tokens, frames, token_lengths, BLANK, zero_infinity=True)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        if epoch in (1, epochs // 8, epochs // 4, epochs // 2, epochs):
            print(f"epoch {epoch:2}  loss {total / len(train):.3f}")
            show(model, held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().epochs, Path(scratch))
