"""The figures of a dataset: speech, text or any samples."""

import contextlib
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.audio.decode import probe
from tarred_datasets.catalogs.folders import Located
from tarred_datasets.catalogs.members import MemberRows, Members
from tarred_datasets.catalogs.nemo.labels import LABEL_KEYS, label_keys, label_name
from tarred_datasets.catalogs.nemo.listed import ListedRows
from tarred_datasets.catalogs.nemo.matching import AUDIO_EXTENSIONS
from tarred_datasets.catalogs.tokens.metadata import Metadata
from tarred_datasets.catalogs.tokens.store import TokenStore
from tarred_datasets.catalogs.webdataset import SampleRows
from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.formats import columns
from tarred_datasets.formats.npy import PICKLE_SUFFIXES, as_tokens, describe_npy
from tarred_datasets.formats.pickles import unpickle
from tarred_datasets.packing.walking import pages_of
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.order import Shards
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.setup import Setup
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.progress import progress_bar
from tarred_datasets.tools.fields import BARE_CLIPS, has_targets, untranscribed_note
from tarred_datasets.tools.in_place import Found, InPlace
from tarred_datasets.tools.lengths import Lengths

_BINS = 20
_PLANNED_ROWS = 100_000
_TYPICAL_BATCH = 32
_TALLIED = {
    "characters": ("text", "normalized_text"),
    "labels": LABEL_KEYS,
    "languages": ("lang",),
    "speakers": ("speaker",),
}


@dataclass
class Survey:
    """`lengths` has one number for each sample, in `unit`, and `bounds` says where each shard's samples start."""

    kind: str
    unit: str
    lengths: Lengths
    bounds: Ints
    shard_bytes: list[int]
    filtered: dict[str, int]
    tallies: dict[str, Counter[str]] = field(default_factory=dict)
    fixed: str | None = None  # Why a cap on the padded size does not apply.
    rows: ListedRows | None = None  # Of speech.
    notes: list[str] = field(default_factory=list)

    @property
    def cap(self) -> str:
        return "batch_duration" if self.unit == "seconds" else "batch_tokens"

    @cached_property
    def budget(self) -> int:
        """A round cap that gives ordinary batches, and that the longest samples fit."""
        wanted = max(_TYPICAL_BATCH * self.lengths.mean(), 2 * self.lengths.most, 1)
        step = 10 ** math.floor(math.log10(wanted))
        return int(math.ceil(wanted / step) * step)

    def per_shard(self) -> Floats:
        return np.diff(self.lengths.totals_before(self.bounds))

    def histogram(self) -> list[dict[str, float]]:
        low, high = self.lengths.least, self.lengths.most
        rough = max((high - low) / _BINS, 0.01 if self.unit == "seconds" else 1)
        step = next(s for s in 10.0 ** math.floor(math.log10(rough)) * np.array([1, 2, 5, 10]) if s >= rough)
        first = low // step
        counts = np.zeros(int(high // step - first) + 1, int)
        for _, own in self.lengths.parts():
            counts += np.bincount((own // step - first).astype(int), minlength=len(counts))
        edges = [round(float((first + at) * step), 6) for at in range(len(counts) + 1)]
        return [{"from": a, "to": b, "count": int(n)} for a, b, n in zip(edges, edges[1:], counts, strict=False)]

    def padding(self, budget: float, bucketing: bool) -> float:
        """The padding of a shuffled epoch on one rank, from the planner itself."""
        stride = ceil_div(len(self.lengths), _PLANNED_ROWS)
        costs = self.lengths.every(stride)
        cap: dict[str, Any] = {self.cap: budget if self.unit == "seconds" else max(int(budget), 1)}
        planner = Planner(
            Shards(ceil_div(self.bounds.astype(np.int64), stride)),
            lambda _: costs,
            Setup(shuffle=True, bucketing=bucketing, **cap),
        )
        batches = planner.epoch(0).stream(0)
        return max(0.0, 1 - float(costs.sum()) / max(float((batches.longest(costs) * batches.sizes).sum()), 1e-9))

    def suggestions(self) -> list[dict[str, Any]]:
        if self.fixed:
            return [{"setting": "shuffle", "value": True, "why": self.fixed}]
        why = f"about {self.budget / max(self.lengths.mean(), 1e-9):,.0f} samples a batch"
        why += f" and {self.padding(self.budget, True):.1%} padding; raise it until the GPU is full"
        found = [{"setting": self.cap, "value": self.budget, "why": why}]
        found.append({"setting": "shuffle", "value": True, "why": "for training"})
        usual = math.ceil(self.lengths.quantile(0.995))
        if self.unit == "seconds" and self.lengths.most > 1.5 * usual:
            why = f"leaves out the {self.lengths.count_above(usual):,} clips that are far longer than the rest"
            found.append({"setting": "max_duration", "value": usual, "why": why})
        return found

    def to_json(self) -> dict[str, Any]:
        lengths, total = self.lengths, self.lengths.total()
        return {
            "kind": self.kind,
            "samples": len(self.lengths),
            **({"hours": total / 3600} if self.unit == "seconds" else {self.unit: int(total)}),
            "filtered": self.filtered,
            "unit": self.unit,
            "lengths": {
                "min": lengths.least,
                "median": lengths.quantile(0.5),
                "mean": lengths.mean(),
                "max": lengths.most,
            },
            "histogram": self.histogram(),
            "shards": len(self.shard_bytes),
            "bytes_on_disk": sum(self.shard_bytes),
            "per_shard": {"samples": _spread(np.diff(self.bounds)), "length": _spread(self.per_shard())},
            **{name: dict(tally.most_common()) for name, tally in self.tallies.items()},
            "suggestions": self.suggestions(),
            "notes": self.notes,
        }


@contextlib.contextmanager
def survey(located: Found) -> Iterator[Survey]:
    with tempfile.TemporaryFile() as file:
        yield _survey(located, Lengths(file))


def _survey(located: Found, lengths: Lengths) -> Survey:
    if isinstance(located, InPlace):
        return _in_place(located, lengths)
    sizes = [max(shard.size, 0) for shard in located.shards.shards]
    if located.metadata is not None:
        return _text(located, Metadata(located.metadata, located.storage), sizes, lengths)
    rows = None if located.manifests is not None else SampleRows(located.shards, located.storage, strict=False)
    if rows is None or located.has_transcripts():
        return _speech(located.rows(), sizes, lengths)
    extensions = Counter(own for row in range(len(rows)) for own in rows.line(row)["extensions"])
    lengths.extend(rows.sizes())
    why = "these samples have no durations; give the Loader a batch_size"
    tallies, notes = {"extensions": extensions}, [BARE_CLIPS] if extensions.keys() <= AUDIO_EXTENSIONS else []
    return Survey("samples", "bytes", lengths, rows.shard_bounds, sizes, rows.filtered, tallies, why, notes=notes)


def _in_place(found: InPlace, lengths: Lengths) -> Survey:
    """Cuts over files are one shard, whose bytes are not counted."""
    rows = found.rows()
    used = np.flatnonzero(np.diff(rows.shard_bounds))
    sizes = [max(file.size, 0) if (file := rows.shards[shard]) else 0 for shard in used.tolist()]
    return replace(_speech(rows, sizes, lengths), bounds=np.append(rows.shard_bounds[used], len(rows)))


def _speech(rows: ListedRows, sizes: list[int], lengths: Lengths) -> Survey:
    filtered = Counter(rows.filtered)
    present = (rows.manifest.names.keys() - LABEL_KEYS) | set(label_keys(rows.manifest))
    keys = {name: next((key for key in own if key in present), None) for name, own in _TALLIED.items()}
    tallies = {name: Counter[str]() for name, key in keys.items() if key}
    unknown = sum(int((~(rows.kept_listing(page).durations > 0)).sum()) for page, _ in pages_of(rows))
    with OpenFiles() as files, progress_bar("Measuring", unknown, bool(unknown)) as advance:
        for page, own in pages_of(rows):
            seconds = np.array(rows.kept_listing(page).durations, float)
            for at in np.flatnonzero(~(seconds > 0)).tolist():
                try:
                    offset = rows.line(own[at]).get("offset") or 0
                    seconds[at] = max(probe(rows.member(own[at], files)).seconds - offset, 0)
                except (DecodeError, ShardError):
                    seconds[at] = 0
                    filtered["unreadable"] += 1
                files.confirm()
                advance(1)
            lengths.extend(seconds)
            table, kept = rows.manifest.pages.table(page), rows.kept.in_page(page)
            for name in (name for name in tallies if keys[name] in table.column_names):
                shown = [label_name(one) for one in columns.values(table[keys[name]].take(kept)) if one is not None]
                tallies[name].update(_characters("".join(shown)) if name == "characters" else shown)
    if "characters" in tallies:  # Equal counts are then listed by code.
        tallies["characters"] = Counter(dict(sorted(tallies["characters"].items())))
    bounds = np.append(rows.shard_bounds[:-2], len(rows))  # Lines without a shard count with the last.
    notes = [] if has_targets(rows.manifest) else [untranscribed_note(rows.manifest.names)]
    return Survey("speech", "seconds", lengths, bounds, sizes, dict(filtered), tallies, rows=rows, notes=notes)


def _characters(text: str) -> dict[str, int]:
    counts = np.bincount(np.frombuffer(text.encode("utf-32-le"), "<u4"))
    return {chr(code): int(counts[code]) for code in np.flatnonzero(counts)}


def _text(located: Located, metadata: Metadata, sizes: list[int], lengths: Lengths) -> Survey:
    fixed = None
    sides = 1
    if metadata.kind:
        store = TokenStore(located.shards, located.storage, strict=True)
        sides = 2 if metadata.kind == "translation" else 1
        members = store.members
        counts = store.counts // sides
        lengths.extend(store.lengths().reshape(-1, sides).sum(axis=1))
        kind = metadata.kind
    else:
        members = Members(located.shards, (".npy", *PICKLE_SUFFIXES), located.storage, strict=True)
        with progress_bar("Reading", len(members)) as advance:
            lengths.extend(np.array(members.each(lambda n, files: advance(1) or _tokens(members, n, files))))
        counts = np.ones(len(members), int)
        batched = "num_batches" in metadata.content
        kind = "pickled batches" if batched else "token chunks"
        fixed = "each sample is a batch, so give the Loader no cap" if batched else "windows need only a batch_size"
    bounds = MemberRows(members, counts).shard_bounds
    return Survey(kind, "tokens", lengths, bounds, sizes, members.filtered, fixed=fixed)


def _tokens(members: Members, number: int, files: OpenFiles) -> int:
    member = members.open(number, files)
    if member.name.lower().endswith(".npy"):
        return describe_npy(member)[2]
    value = unpickle(member)
    if isinstance(value, Mapping):
        return sum(as_tokens(value[side], 2, member).size for side in ("src", "tgt") if side in value)
    return len(as_tokens(value, 1, member))


def _spread(values: Any) -> dict[str, float]:
    low, middle, high = map(float, np.percentile(values, [0, 50, 100]))
    return {"min": low, "median": middle, "mean": float(np.mean(values)), "max": high}
