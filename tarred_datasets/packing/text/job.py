"""The job of packing text. Once it is finished, `packed` in its metadata says which contents it holds."""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tarred_datasets.catalogs.folders import WORK
from tarred_datasets.catalogs.tokens.metadata import METADATA
from tarred_datasets.errors import ShardError
from tarred_datasets.packing.claims import Claim
from tarred_datasets.packing.job import Job, receipt_of
from tarred_datasets.packing.text.chunks import ChunkMaker, nothing_left
from tarred_datasets.packing.text.metadata import TAR_NAMES, TarFacts, TextBase, metadata_files
from tarred_datasets.packing.text.sharding import TextShard, plan_text_shards, token_rate
from tarred_datasets.packing.text.survey import SurveyedSide
from tarred_datasets.packing.text.writer import TextShardWriter
from tarred_datasets.storage.threads import in_threads
from tarred_datasets.storage.writing import Folder

_THREADS = 16


@dataclass(frozen=True)
class TextInput:
    """What is to be packed, and how.

    `inputs` names where it comes from. `files` are further files to put in the folder, such as a trained tokenizer.
    """

    sides: Mapping[str, SurveyedSide]
    maker: ChunkMaker
    has_ids: bool
    shard_tokens: int
    inputs: object
    trained_size: int | None
    files: Mapping[str, bytes]


class TextJob(Job[TextShard]):
    noun = "texts"
    shard_names = TAR_NAMES

    def __init__(self, folder: Folder, given: TextInput, base: TextBase | None) -> None:
        self._given, self._base, self._sides = given, base, list(given.sides.values())
        maker, self._total = given.maker, len(self._sides[0])
        described = (encoder.describe() if encoder else {} for encoder in maker.encoders)
        self._tokenizers = dict(zip(given.sides, described, strict=True))
        if base:
            base.check(self._tokenizers, given.has_ids, folder)
        options = [maker.max_tokens, maker.max_ratio, maker.keep_all, given.has_ids, given.shard_tokens]
        settings = digest_of([self._tokenizers, options])
        # It is still the same command with a mended chat template, or with the tokenizer that mended input trains.
        untemplated = [own | {"chat_template": None} for own in self._tokenizers.values()]
        command = digest_of([given.inputs, given.trained_size or untemplated, options])
        self._contents = digest_of([settings, *(side.digest(0, self._total) for side in self._sides)])
        rate_note = f"{WORK}/rate-{self._contents}"
        rate = float(folder.read(rate_note) or token_rate(self._sides, maker, given.shard_tokens))
        self._files = {**given.files, rate_note: repr(rate).encode()}
        firsts = (base.next_shard, base.content["next_chunk"]) if base else (0, 0)
        super().__init__(folder, plan_text_shards(self._sides, rate, given.shard_tokens, settings, *firsts), command)

    @property
    def is_finished(self) -> bool:
        return self.result() is not None

    @property
    def outcome(self) -> str:
        return digest_of([self._base and self._base.content["sha256"], [shard.recipe for shard in self.shards]])

    def result(self) -> tuple[list[str], int, dict[str, int]] | None:
        """Once it is finished: the names of all tars, and how many of these entries are kept and left out."""
        with contextlib.suppress(ValueError, TypeError, LookupError):
            content = json.loads(self.folder.read(METADATA) or b"{}")
            own = content["packed"][self._contents]
            return content["tar_files"], own["samples"], own["filtered"]
        return None

    def begin(self) -> None:
        super().begin()
        for name, content in self._files.items():
            self.folder.write(name, content)

    def unwritten(self) -> list[TextShard]:
        receipts = set(self.folder.names(WORK))
        return [own for own in super().unwritten() if receipt_of(own) not in receipts or self._receipt(own)["tar"]]

    def task(self, shard: TextShard, claim: Claim) -> TextShardWriter:
        passages = [side.passages(shard.start, shard.stop) for side in self._sides]
        return TextShardWriter(self.folder, shard, passages, self._given.maker, self._given.has_ids, claim)

    def _in_the_way(self, names: list[str]) -> tuple[bool, bool]:
        if self._base:
            is_whole = self.folder.read(METADATA) != self._base.stored
        else:
            is_whole = any(name.startswith("metadata") and name.endswith(".json") for name in names)
        return any(map(self._is_new_shard, names)), is_whole

    def _conclude(self, claim: Claim) -> None:
        receipts = in_threads(self._receipt, self.shards, _THREADS)
        tars = [TarFacts(**receipt["tar"]) for receipt in receipts if receipt["tar"]]
        filtered = sum((Counter(receipt["filtered"]) for receipt in receipts), Counter[str]())
        if not tars:
            self.tidy()
            raise nothing_left(self._total, filtered)
        kind = "text" if len(self._sides) == 1 else "translation"
        facts: dict[str, Any] = {"has_ids": self._given.has_ids, "filtered": filtered, "contents": self._contents}
        for name, content in metadata_files(kind, self._tokenizers, tars, base=self._base, **facts).items():
            with self.folder.create(name) as file:
                file.write(content)
                claim.confirm()

    def _receipt(self, shard: TextShard) -> dict[str, Any]:
        if (receipt := self.folder.read(f"{WORK}/{receipt_of(shard)}")) is None:
            raise ShardError(f"The receipt for {shard.name} has gone from {self.folder}. Run the command again.")
        return dict(json.loads(receipt))


def digest_of(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=repr).encode()).hexdigest()[:32]
