"""A database in a temporary file, for whatever a command has to remember of every line."""

import contextlib
import itertools
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tarred_datasets.errors import ShardError

_CACHE_KIB = 8 << 10  # A sort takes as much again, and merges the rest from files.
_PIECE = 1 << 20


class Scratch:
    """SQLite unlinks its files as it makes them, so even a kill leaves nothing. A fork must not use it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.execute, self.executemany = database.execute, database.executemany
        self._tables = itertools.count()
        self._pieces = self.table("piece BLOB")
        self._next_piece = 0

    @classmethod
    @contextlib.contextmanager
    def opened(cls) -> Iterator["Scratch"]:
        try:
            with contextlib.closing(sqlite3.connect("")) as database:
                for setting in ("temp_store = FILE", "journal_mode = OFF", f"cache_size = -{_CACHE_KIB}"):
                    database.execute(f"PRAGMA {setting}")
                yield cls(database)
        except sqlite3.OperationalError as error:
            if not getattr(error, "sqlite_errorname", "").startswith(
                ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")
            ):
                raise
            raise ShardError(
                f"The lines cannot be kept in a temporary file: {error}. Set TMPDIR to a larger disk."
            ) from None

    def table(self, columns: str, options: str = "") -> str:
        """Make a table, and return its name."""
        name = f"t{next(self._tables)}"
        self.execute(f"CREATE TABLE {name} ({columns}) {options}")
        return name

    def define(self, name: str, function: Callable[..., int]) -> None:
        """Let queries call a function."""
        self._database.create_function(name, -1, function)

    def index(self, table: str, columns: str) -> None:
        self.execute(f"CREATE INDEX {table}_{next(self._tables)} ON {table} ({columns})")

    def column(self, query: str, *parameters: object) -> Iterator[Any]:
        """The values of a query for one column, as they are read."""
        return (value for (value,) in self.execute(query, parameters))

    def put(self, content: bytes) -> range:
        """Keep bytes of any length. The result says where they are."""
        first = self._next_piece
        for start in range(0, len(content), _PIECE):
            piece = memoryview(content)[start : start + _PIECE]
            self.execute(f"INSERT INTO {self._pieces} (rowid, piece) VALUES (?, ?)", (self._next_piece, piece))
            self._next_piece += 1
        return range(first, self._next_piece)

    def pieces(self, where: range) -> Iterable[bytes]:
        query = f"SELECT piece FROM {self._pieces} WHERE rowid >= ? AND rowid < ? ORDER BY rowid"
        return self.column(query, where.start, where.stop)


def as_key(text: str) -> bytes:
    """A file's name need not be UTF-8, which SQLite's text must be."""
    return text.encode(errors="surrogatepass")


def from_key(key: bytes) -> str:
    return key.decode(errors="surrogatepass")
