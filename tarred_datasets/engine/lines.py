"""A table that is read one value at a time, and a line of it as a mapping."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from tarred_datasets.formats import columns
from tarred_datasets.storage.cache import Stored

FILE_ID = "file_id"


class Lines:
    """The lines of a table whose columns are in one chunk each. `name` says in a message where they are from."""

    def __init__(self, stored: Stored, name: str) -> None:
        self._stored = stored
        self.name = name

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "field"}

    @property
    def table(self) -> pa.Table:
        return self._stored.table

    @cached_property
    def names(self) -> dict[str, None]:
        """The fields that a line may have, in order."""
        return dict.fromkeys([*self.table.column_names, FILE_ID])

    @cached_property
    def field(self) -> dict[str, columns.Column]:
        """`field[name](line)` is that line's value, or None."""
        return accessors(self.table)

    def is_known(self, name: str) -> bool:
        """Whether any line of the dataset has the field."""
        return name in self.names

    def entry(self, line: int) -> int:
        """The line's number among all that its file or files list."""
        return line

    def key(self, line: int) -> str:
        """Only the lines that a dataset of speech reads know their keys."""
        raise NotImplementedError

    def place(self, line: int) -> str:
        return f"{self.name}, row {line}"

    def beside(self, line: int, path: str) -> str:
        """Where a file is that the line names by `path`."""
        return path


def accessors(table: pa.Table) -> dict[str, columns.Column]:
    """A function from a line to its value for any name, each made when it is first asked for."""
    return _Accessors(table)


class _Accessors(dict[str, columns.Column]):
    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __missing__(self, name: str) -> columns.Column:
        return self.setdefault(name, columns.accessor(self._table, name))


class Line(Mapping[str, Any]):
    """One line, read a field at a time. It pickles as a dict.

    A field that only other lines have is listed and gives None, but `get` and `in` take it for absent.
    """

    __slots__ = ("lines", "number")

    def __init__(self, lines: Lines, number: int) -> None:
        self.lines = lines
        self.number = number

    def __getitem__(self, name: str) -> Any:
        value = self.get(name)
        if value is None and not self.lines.is_known(name):
            raise KeyError(f"No manifest line has {name!r}; the keys are {', '.join(self)}")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        lines = self.lines
        if name not in lines.names:
            return default
        value = lines.field[name](self.number)
        return default if value is None or value != value else value  # A column of numbers has NaN for none.

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.get(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.lines.names)

    def __len__(self) -> int:
        return len(self.lines.names)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    @property
    def place(self) -> str:
        return self.lines.place(self.number)

    @property
    def entry(self) -> int:
        return self.lines.entry(self.number)


class LineBatch:
    """Line `numbers[i]` of `tables[i]`, for each i. A field of all can be read with no object for each line."""

    def __init__(self, tables: Sequence[Lines], numbers: Sequence[int]) -> None:
        self._tables, self._numbers = tables, numbers

    def __iter__(self) -> Iterator[Line]:
        return map(Line, self._tables, self._numbers)

    def values(self, name: str) -> list[Any]:
        """As they are stored: a column of numbers has NaN for none."""
        return [table.field[name](number) for table, number in zip(self._tables, self._numbers, strict=True)]
