"""Fields that every line of a dataset is given, as the `tags` of a config's source."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from tarred_datasets.engine.lines import Line

IN_STATE = "tags."
"""A state holds the digest of a tag as that of a column whose name starts so."""


class Tags(NamedTuple):
    """A tag beats the line's own field, unless it is one of `defaults`. A tag of None hides the field.

    `read` are the names that make the samples, so that a state also notices when such a tag is added.
    """

    values: Mapping[str, Any]
    defaults: Collection[str] = ()
    read: Collection[str] = ()

    def on(self, line: Line) -> Line:
        return _TaggedLine(line, self) if self.values else line


class _TaggedLine(Line):
    __slots__ = ("_tags",)

    def __init__(self, line: Line, tags: Tags) -> None:
        super().__init__(line.lines, line.number)
        self._tags = tags

    def __getitem__(self, name: str) -> Any:
        return self.get(name) if name in self._tags.values else super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self._tags.values:
            return super().get(name, default)
        tag = self._tags.values[name]
        value = default if tag is None else tag
        return super().get(name, value) if name in self._tags.defaults else value

    def __iter__(self) -> Iterator[str]:
        return iter({**self.lines.names, **self._tags.values})

    def __len__(self) -> int:
        return len(self.lines.names.keys() | self._tags.values.keys())
