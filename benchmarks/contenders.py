"""Each loader, set up as its users would, to give shuffled, padded batches of audio and tokens."""

import io
import itertools
import os
import tarfile
from collections.abc import Iterator
from multiprocessing import get_context

import miniaudio
import numpy as np
import soundfile
import soxr
import torch
import webdataset
from braceexpand import braceexpand
from corpora import LABELS, RATE, Corpus
from nemo.collections.asr.data.audio_to_text import TarredAudioToCharDataset
from nemo.collections.asr.data.audio_to_text_lhotse import LhotseSpeechToTextBpeDataset
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from nemo.collections.common.parts.preprocessing.parsers import make_parser
from omegaconf import OmegaConf
from timing import Epoch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import tarred_datasets as td

BATCH = 32
SHUFFLE = 4 * BATCH  # NeMo's default.


def ours(corpus: Corpus, workers: int) -> Epoch:
    dataset = td.TarredAudioToCharDataset(corpus.tars, corpus.manifest, LABELS, RATE, shuffle_n=SHUFFLE)
    return td.Loader(dataset, batch_size=BATCH, num_workers=workers, persistent_workers=True).__iter__


def torch_loader(dataset: torch.utils.data.Dataset, workers: int, collate_fn: object) -> Epoch:
    return DataLoader(
        dataset, BATCH, num_workers=workers, persistent_workers=workers > 0, collate_fn=collate_fn
    ).__iter__


def nemo(corpus: Corpus, workers: int) -> Epoch:
    dataset = TarredAudioToCharDataset(corpus.tars, corpus.manifest, LABELS, RATE, shuffle_n=SHUFFLE)
    return torch_loader(dataset, workers, dataset.collate_fn)


def lhotse(corpus: Corpus, workers: int) -> Epoch:
    config = {
        "manifest_filepath": f"{corpus.folder}/sharded_manifests/manifest_{{0..{corpus.shards - 1}}}.json",
        "tarred_audio_filepaths": corpus.tars,
        "batch_size": BATCH,
        "shuffle": True,
        "shuffle_buffer_size": SHUFFLE,
        "num_workers": workers,
    }
    parser = make_parser(LABELS, "en")
    dataset = LhotseSpeechToTextBpeDataset(parser)
    endless = iter(get_lhotse_dataloader_from_config(OmegaConf.create(config), 0, 1, dataset, parser))
    steps = len(corpus.lines()) // BATCH
    return lambda: itertools.islice(endless, steps)


def wds(corpus: Corpus, workers: int, urls: str | None = None) -> Epoch:
    parser = make_parser(LABELS, "en")
    tokens = {line["audio_filepath"]: torch.tensor(parser(line["text"])) for line in corpus.lines()}
    extension = next(iter(tokens)).rpartition(".")[2]

    def decode(sample: dict) -> tuple[torch.Tensor, torch.Tensor]:
        audio, rate = soundfile.read(io.BytesIO(sample[extension]), dtype="float32")
        audio = audio if rate == RATE else soxr.resample(audio, rate, RATE)
        return torch.from_numpy(audio), tokens[f"{sample['__key__']}.{extension}"]

    def collate(samples: list) -> list[torch.Tensor]:
        columns = zip(*samples, strict=True)
        return [x for c in columns for x in (pad_sequence(c, batch_first=True), torch.tensor(list(map(len, c))))]

    dataset = webdataset.WebDataset(urls or corpus.tars, shardshuffle=corpus.shards).shuffle(SHUFFLE).map(decode)
    return torch_loader(dataset, workers, collate)


def floor(corpus: Corpus, workers: int) -> Epoch:
    """Only the read and the conversion into recycled memory: no padding, tokens or hand-over. It yields seconds."""
    spans = []
    for path in braceexpand(corpus.tars):
        with tarfile.open(path) as tar:
            descriptor = os.open(path, os.O_RDONLY)
            spans += [(descriptor, member.offset_data, member.size) for member in tar]
    np.random.default_rng(0).shuffle(spans)
    batches = [spans[start : start + BATCH] for start in range(0, len(spans), BATCH)]
    if not workers:
        return lambda: [_bare(batches)]
    pool = get_context("fork").Pool(workers)
    return lambda: pool.map(_bare, [batches[worker::workers] for worker in range(workers)])


_SCRATCH, _BATCH = np.empty(1 << 22, np.uint8), np.empty(BATCH * 20 * RATE, np.float32)


def _bare(batches: list[list[tuple[int, int, int]]]) -> float:
    return sum(frames for batch in batches for frames in _convert(batch)) / RATE


def _convert(batch: list[tuple[int, int, int]]) -> Iterator[int]:
    at = 0
    for descriptor, start, size in batch:
        data = _SCRATCH[: os.preadv(descriptor, [_SCRATCH[:size]], start)]
        magic, rate = data[:4].tobytes(), RATE
        if magic == b"RIFF":
            samples, rate = data[44:].view(np.int16), int(data[24:28].view(np.uint32)[0])
        elif magic == b"fLaC":
            samples = np.frombuffer(miniaudio.flac_read_s16(data.tobytes()).samples, np.int16)
        else:
            samples = soundfile.read(io.BytesIO(data), dtype="float32")[0]
        if rate != RATE:
            samples = soxr.resample(samples * np.float32(2**-15), rate, RATE)
        out = _BATCH[at : (at := at + len(samples))]
        out[:] = samples
        if samples.dtype == np.int16:
            out *= np.float32(2**-15)
        yield len(out)
