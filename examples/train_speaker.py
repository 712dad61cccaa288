"""Tell apart the three voices of Debian's Asterisk prompts, trained with noise from tars.

apt-get install asterisk-core-sounds-en-wav asterisk-core-sounds-fr-wav asterisk-core-sounds-ru-wav

Each voice has its own language and recording, so this is far easier than real speaker recognition.
"""

import argparse
import tempfile
from pathlib import Path

import asterisk
import numpy as np
import soundfile
import torch
from torch import nn

import tarred_datasets as td

RATE = 8000


def pack_noise(folder: Path) -> dict[str, object]:
    """Hiss and rumble of several colours."""
    rng = np.random.default_rng(0)
    for index in range(8):
        audio = np.convolve(rng.normal(size=5 * RATE), np.ones(1 + 3 * index))
        soundfile.write(folder / f"noise{index}.wav", audio / np.abs(audio).max(), RATE)
    lines = ({"audio_filepath": f"noise{index}.wav"} for index in range(8))
    packed = td.pack(asterisk.write_manifest(folder / "noise.json", lines), folder / "noise", 2)
    return {"manifest_path": packed.manifest, "audio_tar_filepaths": packed.shards}


def main(folder: Path, epochs: int) -> None:
    torch.manual_seed(0)
    lines = (
        {"audio_filepath": str(path), "label": voice, "prompt": name}
        for lang, voice in asterisk.VOICES.items()
        for name, path in asterisk.recordings(lang).items()
        if not name.startswith("silence/") and soundfile.info(path).frames
    )
    packed = td.pack(asterisk.write_manifest(folder / "loose.json", lines), folder / "speech", 16, shuffle=True)

    def split(augmentor: dict[str, object]) -> list[td.TarredAudioToSpeechLabelDataset]:
        dataset = td.TarredAudioToSpeechLabelDataset(
            audio_tar_filepaths=packed.shards,
            manifest_filepath=packed.manifest,
            labels=None,
            featurizer=td.WaveformFeaturizer(RATE, augmentor=augmentor),
            min_duration=0.5,
        )
        return td.random_split(dataset, [0.8, 0.2], seed=0, by="prompt")

    crop = {"random_segment": {"prob": 1, "duration_sec": 1.5}}
    train, _ = split(crop | {"noise": {"prob": 0.7, "min_snr_db": 5, "max_snr_db": 25} | pack_noise(folder)})
    _, held_out = split(crop)
    options = {"batch_size": 32, "collate_fn": train.fixed_seq_collate_fn}
    options["features"] = td.AudioToMelSpectrogramPreprocessor(RATE, features=40, normalize="all_features", pad_to=0)

    layers = [nn.Conv1d(40, 64, 5), nn.ReLU(), nn.Conv1d(64, 64, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(64, train.num_classes))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    loader = td.Loader(train, shuffle=True, num_workers=1, **options)
    for epoch in range(1, epochs + 1):
        for features, _, speakers, _ in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features), speakers).backward()
            optimizer.step()
        right = sum(int((model(batch[0]).argmax(1) == batch[2]).sum()) for batch in td.Loader(held_out, **options))
        print(
            f"epoch {epoch}  accuracy {right / len(held_out):.1%} on {len(held_out)} held-out clips (chance is a third)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().epochs)
