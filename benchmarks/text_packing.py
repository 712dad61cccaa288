"""`td.pack_text`, from a file to finished tars, beside its tokenizer alone on the same texts in memory."""

import io
import itertools
import json
import shutil
import statistics
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import torch
from corpora import HOME
from timing import describe_machine, header, row

import tarred_datasets as td

FOLDER = HOME / "text_packing"
GPT2 = "openai-community/gpt2"
ROUNDS = 3
BATCH_CHARACTERS = 4 << 20  # What the tokenizer alone is given at once.

Encode = Callable[[list[str]], Any]


def real_texts(characters: int, unit: str) -> list[str]:
    """The Python sources of torch, as documents of up to 4,000 characters or as their longer lines."""
    texts, total = [], 0
    for path in sorted(Path(torch.__file__).parent.rglob("*.py")):
        source = path.read_text()
        if unit == "documents":
            own = [source[at : at + 4000] for at in range(0, len(source), 4000)]
        else:
            own = [line for line in map(str.strip, source.split("\n")) if len(line) > 50]
        texts += filter(str.strip, own)
        total += sum(map(len, own))
        if total >= characters:
            break
    return texts


def stored(shards: list[str]) -> Iterator[list[int]]:
    for path in shards:
        with tarfile.open(path) as tar:
            arrays = [np.load(io.BytesIO(tar.extractfile(info).read())) for info in tar]
        for tokens, borders in zip(arrays[::2], arrays[1::2], strict=True):
            yield from (tokens[start:stop].tolist() for start, stop in itertools.pairwise(borders))


def seconds_of(function: Callable[[], object]) -> np.ndarray:
    """By the wall clock, and of CPU time."""
    before = np.array([time.perf_counter(), time.process_time()])
    function()
    return np.array([time.perf_counter(), time.process_time()]) - before


def compare(name: str, texts: list[str], tokenizer: Any, own_calls: dict[str, Encode]) -> None:
    source, out = FOLDER / "texts.jsonl", FOLDER / "out"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    size = len(texts) * BATCH_CHARACTERS // sum(map(len, texts))
    batches = [texts[at : at + size] for at in range(0, len(texts), size)]

    def pack() -> list[str]:
        shutil.rmtree(out, ignore_errors=True)
        return td.pack_text(source, out, tokenizer=tokenizer, special_tokens="eos", progress=False).shards

    def alone(encode: Encode) -> Callable[[], int]:
        return lambda: sum(len(encode(batch)) for batch in batches)

    ours, first = list(stored(pack())), next(iter(own_calls.values()))
    assert ours == [[*getattr(own, "ids", own), tokenizer.eos_id] for batch in batches for own in first(batch)]
    tokens = sum(map(len, ours))
    del ours  # Or the garbage collector would walk it on the clock.
    contenders = [pack, *map(alone, own_calls.values())]
    packing, *others = np.array([[seconds_of(own) for own in contenders] for _ in range(ROUNDS)]).swapaxes(0, 1)
    for call, theirs in zip(own_calls, others, strict=True):
        wall, cpu = np.median(theirs / packing, axis=0)
        speeds = (tokens / statistics.median(own[:, 0]) for own in (theirs, packing))
        row(name, f"`{call}`", *speeds, f"**{wall:.0%}**", f"{cpu:.0%}")


def compare_text_packing() -> None:
    from transformers import AutoTokenizer

    describe_machine(["tokenizers", "sentencepiece"])
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    documents, lines = real_texts(12 << 20, "documents"), real_texts(6 << 20, "lines")
    header("Texts", "The tokenizer's call", "Its tokens/s", "`pack_text`", "Share", "Share by CPU time")

    backend, gpt2 = AutoTokenizer.from_pretrained(GPT2).backend_tokenizer, td.HuggingFaceTokenizer(GPT2)
    calls = {"encode_batch": backend.encode_batch, "encode_batch_fast": backend.encode_batch_fast}
    compare("GPT-2, documents", documents, gpt2, calls)
    compare("GPT-2, lines", lines, gpt2, calls)

    model = FOLDER / "trained/tokenizer.model"
    td.pack_text(({"text": line} for line in lines[::8]), model.parent, train_vocab_size=8000, progress=False)
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    compare("SentencePiece, documents", documents, td.SentencePieceTokenizer(model), {"encode": processor.encode})
    shutil.rmtree(FOLDER)
