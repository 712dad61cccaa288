"""One planned shard of text to its tar, with a receipt that says what the metadata needs to know of it."""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from tarred_datasets.catalogs.folders import WORK
from tarred_datasets.catalogs.tokens import stamps
from tarred_datasets.catalogs.tokens.store import BORDERS, IDS, MASK, TOKENS
from tarred_datasets.engine.deferred import Array
from tarred_datasets.formats.npy import narrowest
from tarred_datasets.packing.claims import Claim
from tarred_datasets.packing.job import Abandoned, receipt_of, remove_shard
from tarred_datasets.packing.output import TarWriter, npy_bytes
from tarred_datasets.packing.text.chunks import ChunkMaker, TokenChunk
from tarred_datasets.packing.text.metadata import TarFacts
from tarred_datasets.packing.text.sharding import TextShard
from tarred_datasets.packing.text.survey import Passage
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.writing import Folder

_ENOUGH_FAULTS = 100


@dataclass
class TextShardWriter:
    """One shard to write, in any process. If all its entries are left out, it has a receipt and no tar."""

    folder: Folder
    shard: TextShard
    sides: Sequence[Sequence[Passage]]
    maker: ChunkMaker
    has_ids: bool
    claim: Claim

    def run(self) -> list[str]:
        """Return the faults of its bad conversations. With any, the shard is not written."""
        self.claim.confirm()
        faults: list[str] = []
        dropped, facts = Counter[str](), None
        with contextlib.suppress(Abandoned), TarWriter.to(self.folder, self.shard.name) as writer:
            facts = self._write(writer, self._chunks(dropped, faults))
            if faults or facts is None:
                raise Abandoned
            self.claim.confirm()
        if faults:
            return faults[:_ENOUGH_FAULTS]
        if facts is None:
            self.claim.confirm()
            remove_shard(self.folder, self.shard.name)
        receipt = {"tar": facts and asdict(facts), "filtered": dropped}
        self.folder.write(f"{WORK}/{receipt_of(self.shard)}", json.dumps(receipt).encode())
        return []

    def _chunks(self, dropped: Counter[str], faults: list[str]) -> Iterator[TokenChunk]:
        """Those that have a row."""
        done = 0
        with contextlib.closing(self.maker.chunks(self.sides, self.shard.chunk_weight)) as chunks:
            for chunk in chunks:
                dropped.update(chunk.dropped)
                faults += [f"{self._place(done + row)}: {reason}" for row, reason in sorted(chunk.faults.items())]
                done += chunk.entries
                if len(faults) >= _ENOUGH_FAULTS:
                    return
                if chunk.ids:
                    yield chunk

    def _write(self, writer: TarWriter, chunks: Iterator[TokenChunk]) -> TarFacts | None:
        content, probed = hashlib.sha256(), b""
        lengths: list[Array] = []
        for number, chunk in enumerate(chunks, self.shard.first_chunk):
            tokens, borders, mask = chunk.sequences
            members = {TOKENS: npy_bytes(narrowest(tokens)), BORDERS: npy_bytes(narrowest(borders))}
            if mask is not None:
                members[MASK] = npy_bytes(np.packbits(mask))
            if self.has_ids:
                members[IDS] = json.dumps(chunk.ids, separators=(",", ":")).encode()
            for suffix, data in members.items():
                writer.add(f"chunk_{number}{suffix}", Member.of_bytes(data, suffix))
            for digested in (tokens.astype("<i8", copy=False).data, borders.astype("<i8").data, members.get(MASK, b"")):
                content.update(digested)
            if not lengths:
                probed = members[TOKENS][stamps.PROBED]
            lengths.append(narrowest(np.diff(borders)))
        if not lengths:
            return None
        index = writer.index
        checksum = stamps.checksum_stamp(index.names, index.checksums or ())
        probe = stamps.probe_stamp(index.names, index.sizes, probed)
        kind = "text" if len(self.sides) == 1 else "translation"
        return TarFacts.of(self.shard.name, kind, index.names, lengths, checksum, probe, content.hexdigest())

    def _place(self, row: int) -> str:
        for passage in self.sides[0]:
            if row < passage.stop - passage.start:
                break
            row -= passage.stop - passage.start
        return f"{passage.slice.name}, record {passage.before + passage.start + row + 1}"
