"""A tokenizer whose tokens can be foreseen, and a reader of packs that uses only tarfile and NumPy."""

import io
import itertools
import json
import random
import tarfile

import numpy as np


class Bytes:
    """Each byte is a token, so no change to a text goes unseen."""

    pad_id, bos_id, eos_id = 256, 257, 258

    def text_to_ids(self, text):
        return list(text.encode())


def some_texts(count, seed=0):
    draw = random.Random(seed)
    return [f"<{seed}.{n}>" + "".join(draw.choices("abcé ", k=draw.randrange(40))) + "." for n in range(count)]


def jsonl(texts, key="text"):
    return "".join(json.dumps({key: text, "id": f"d{n}"}) + "\n" for n, text in enumerate(texts)).encode()


def chunks_in(packed):
    """Each chunk's members, by their kind, from the result of packing or from a list of tars."""
    for path in getattr(packed, "shards", packed):
        with tarfile.open(path) as tar:
            for _, members in itertools.groupby(tar, lambda info: info.name.partition(".")[0]):
                data = {info.name.split(".")[1]: tar.extractfile(info).read() for info in members}
                yield {
                    kind: json.loads(own) if kind == "ids" else np.load(io.BytesIO(own)) for kind, own in data.items()
                }


def sequences_in(packed):
    return [own.tolist() for chunk in chunks_in(packed) for own in np.split(chunk["tokens"], chunk["borders"][1:-1])]


def texts_in(packed):
    return [bytes(token for token in own if token < 256).decode() for own in sequences_in(packed)]


def ids_in(packed):
    return [own for chunk in chunks_in(packed) for own in chunk["ids"]]
