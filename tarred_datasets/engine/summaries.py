"""What a catalog says of its shards, and what has to be found out from their tables. Each is a cached pass."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tarred_datasets.engine.catalog import Catalog
from tarred_datasets.engine.digests import quick_digest
from tarred_datasets.engine.tally import Costs, Tally, count_costs
from tarred_datasets.errors import ConfigError
from tarred_datasets.formats import columns
from tarred_datasets.plan.hashing import Floats, Ints

_NO_COSTS = Costs(np.zeros(0))
_SLACK = 1e-6  # Seconds, for sums that floats cannot hold.


class Summaries:
    """`digest` and `durations` are None unless every shard that has rows states them."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._stated = Tally(catalog._derive("summaries", "stated", self._gather, quiet=False))
        facts = json.loads(self._stated.stored.table.schema.metadata[b"stated"])
        self.digest: str | None = facts["digest"]
        self.durations = self._stated if facts["durations"] else None
        self.resolution: float = facts["resolution"]
        self.starts: list[int] = [0, *np.cumsum(self._stated.column("stated_rows")).tolist()]

    def table(self, shard: int) -> pa.Table:
        """The catalog's, checked against the count that it once gave."""
        table, count = self._catalog._lines_of(shard).table, self.starts[shard + 1] - self.starts[shard]
        if len(table) != count:
            raise ConfigError(
                f"The table of {self._catalog._shard_name(shard)} has {len(table)} rows, but was counted with {count}. "
                f"Put all that it is made from into {type(self._catalog).__name__}.cache_key."
            )
        if self.durations is not None and count:
            self._check_durations(table, shard)
        return table

    def tables(self) -> Iterator[pa.Table]:
        return map(self.table, range(len(self.starts) - 1))

    @property
    def schema(self) -> pa.Schema:
        """Of all tables together. With stated digests, that of the first stands for it."""
        return self._survey.schema.remove_metadata()

    @property
    def column_digests(self) -> dict[str, str]:
        """Empty with stated digests."""
        return dict(json.loads(self._survey.schema.metadata[b"digests"]))

    def numbers(self, shard: int, column: str) -> Floats:
        """A shard's column of numbers, with NaN for none."""
        return _numbers(self.table(shard), column)

    def tally(self, column: str) -> Tally:
        if column == "duration" and self.durations is not None:
            return self.durations

        def build() -> pa.Table:
            return count_costs(Costs(self.numbers(shard, column)) for shard in range(len(self.starts) - 1))

        return Tally(self._catalog._derive("summaries", ["tally", column], build, quiet=True))

    def stated_durations(self, summary: Mapping[str, Any], shard: int) -> tuple[Floats, Ints]:
        try:
            seconds, counts = map(np.asarray, summary["durations"])
            is_sound = seconds.ndim == 1 and seconds.shape == counts.shape and counts.sum() == summary["rows"]
            if is_sound and seconds.dtype.kind in "iuf" and counts.dtype.kind in "iu" and counts.min() >= 0:
                return seconds, counts
        except (TypeError, ValueError):
            pass
        raise self._bad("durations must be a list of seconds and one of whole counts that add up to its rows", shard)

    @cached_property
    def _survey(self) -> pa.Table:
        def build() -> pa.Table:
            if self.digest is not None:
                first = self.table(int(np.flatnonzero(np.diff(self.starts))[0]))
                return first.schema.with_metadata({"digests": "{}"}).empty_table()
            types, digests = columns.Types(), dict[str, Any]()
            for start, table in zip(self.starts, self.tables(), strict=False):
                types.add(table)
                for name in table.column_names if len(table) else ():
                    own = quick_digest(table[name].chunk(0))
                    digests.setdefault(name, hashlib.sha256()).update(b"%d %d " % (start, own))
            found = {name: digest.hexdigest() for name, digest in digests.items()}
            return types.schema().with_metadata({"digests": json.dumps(found)}).empty_table()

        return self._catalog._derive("summaries", "columns", build, quiet=True).table

    def _gather(self) -> pa.Table:
        rows: list[int] = []
        digest, lacking, resolutions = hashlib.sha256(), set[str](), {0.0}

        def durations_of(shard: int) -> Costs:
            summary = self._catalog.summary(shard)
            count = summary.get("rows") if isinstance(summary, Mapping) else None
            if not isinstance(count, int | np.integer) or count < 0:
                raise self._bad(f'answer must be a dict with the count of "rows", got {summary!r:.200}', shard)
            rows.append(int(count))
            if not count:
                return _NO_COSTS
            if not isinstance(own := summary.get("digest"), str | None):
                raise self._bad(f"digest must be text, got {own!r:.200}", shard)
            if not isinstance(resolution := summary.get("resolution", 0), int | float) or not resolution >= 0:
                raise self._bad(f"resolution must be a number of at least 0, got {resolution!r:.200}", shard)
            lacking.update(name for name in ("digest", "durations") if summary.get(name) is None)
            resolutions.add(resolution)
            digest.update(f"{own}\0".encode())
            return _NO_COSTS if "durations" in lacking else Costs(*self.stated_durations(summary, shard))

        table = count_costs(map(durations_of, range(len(self._catalog._shard_files))))
        facts = {
            "digest": None if "digest" in lacking else digest.hexdigest(),
            "durations": "durations" not in lacking,
            "resolution": max(resolutions),
        }
        table = table.append_column("stated_rows", pa.array(rows, pa.int64()))
        return table.replace_schema_metadata(table.schema.metadata | {b"stated": json.dumps(facts)})

    def _check_durations(self, table: pa.Table, shard: int) -> None:
        """Caps hold only if no row is longer than the plan has taken it for."""
        seconds, counts = self.stated_durations(self._catalog.summary(shard), shard)
        order = np.argsort(seconds)
        found = np.sort(_numbers(table, "duration"))
        stated = np.repeat(seconds[order].astype(float), counts[order])
        if not (fits := (found <= stated) & (stated <= found + self.resolution + _SLACK) | np.isnan(stated)).all():
            at = int(fits.argmin())
            raise self._bad(f"durations have {stated[at]} where its table has {found[at]}", shard)

    def _bad(self, rule: str, shard: int) -> ConfigError:
        catalog = self._catalog
        return ConfigError(f"{type(catalog).__name__}.summary fails for {catalog._shard_name(shard)}: the {rule}.")


def _numbers(table: pa.Table, column: str) -> Floats:
    return np.asarray(table[column].to_numpy(), float) if column in table.column_names else np.full(len(table), np.nan)
