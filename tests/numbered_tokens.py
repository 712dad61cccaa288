"""Token files in which every token is a different number, so that a batch tells just what it is made of."""

import itertools
import pickle

import numpy as np
from helpers import write_tar

from tarred_datasets.catalogs.tokens import cutting, stream
from tarred_datasets.plan import token_blocks


def numbered_documents(count, first=1, median=12, seed=0):
    sizes = np.maximum(np.random.RandomState(seed).lognormal(np.log(median), 1.0, count).astype(int), 1)
    return [own.tolist() for own in np.split(np.arange(first, first + sizes.sum()), np.cumsum(sizes)[:-1])]


def write_pickles(folder, documents, tars=3, per_member=10):
    """Tars of pickled lists of documents."""
    folder.mkdir(parents=True, exist_ok=True)
    members = [
        (f"part_{at}.pkl", pickle.dumps(documents[at : at + per_member])) for at in range(0, len(documents), per_member)
    ]
    for number, own in enumerate(np.array_split(np.arange(len(members)), tars)):
        write_tar(folder / f"shard_{number}.tar", [members[at] for at in own])
    return folder


def small_blocks(monkeypatch, tokens=400):
    """Have little data fall into many blocks."""
    monkeypatch.setattr(token_blocks, "BLOCK", 2 * tokens)
    for module in (cutting, stream):
        monkeypatch.setattr(module, "SMALL_BLOCK", tokens)


def rows_in(steps):
    """The rows of what `Cluster.run` gave, without their padding."""
    rows = (row for step in steps for batch in step for row in batch["input_ids"].tolist())
    return [tuple(filter(None, row)) for row in rows]


def tokens_in(steps):
    return sorted(itertools.chain.from_iterable(rows_in(steps)))


def all_of(documents):
    return sorted(itertools.chain.from_iterable(documents))
