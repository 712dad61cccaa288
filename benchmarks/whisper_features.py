"""`td.WhisperLogMel` beside transformers' `WhisperFeatureExtractor`, on one thread and the same clips in memory.

The extractor is called in each way that gives Whisper's 3,000 frames, and the ratio is to its fastest in that round.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from timing import describe_machine, header, row
from transformers import WhisperFeatureExtractor

import tarred_datasets as td

RATE = 16000
CLIPS = 16
ROUNDS = 7


def seconds_of(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def compare(seconds: int, n_mels: int) -> None:
    audio = np.random.default_rng(0).normal(0, 0.1, (CLIPS, seconds * RATE)).astype(np.float32)
    extractor, mel = WhisperFeatureExtractor(feature_size=n_mels), td.WhisperLogMel(n_mels)

    def extract(clips: np.ndarray) -> np.ndarray:
        return extractor(clips, sampling_rate=RATE, return_tensors="np").input_features

    def ours() -> torch.Tensor:
        return mel(torch.from_numpy(audio), torch.full([CLIPS], seconds * RATE))[0]

    ways = [lambda: extract(audio), lambda: np.concatenate([extract(clip) for clip in audio])]
    difference = max(float(np.abs(way() - ours().numpy()).max()) for way in ways)
    assert difference < 1e-3, difference
    rounds = np.array([[seconds_of(contender) for contender in (*ways, ours)] for _ in range(ROUNDS)])
    ratio = statistics.median(rounds[:, :-1].min(axis=1) / rounds[:, -1])
    row(f"{seconds} s", n_mels, *(CLIPS / np.median(rounds, axis=0)), f"**{ratio:.1f}x**", f"{difference:.0e}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    describe_machine(["torch", "transformers"])
    header("Clips", "Mels", "Extractor, clips/s: by batch", "By clip", "Ours", "Ratio", "Largest difference")
    for clip_seconds, mels in [(5, 80), (5, 128), (15, 80), (30, 80)]:
        compare(clip_seconds, mels)
