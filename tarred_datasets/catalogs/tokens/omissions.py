"""What was found among token files and is left out."""

import warnings

UNREAD, UNREADABLE, DAMAGED = "unread_members", "unreadable_members", "damaged_shards"

_WARNINGS = {
    DAMAGED: "{} shard(s) are damaged, and their lost members are left out.",
    UNREADABLE: "{} file(s) or member(s) cannot be read, and are left out.",
    UNREAD: "{} file(s) or member(s) look like data, and are not read.",
}


class Omissions(dict[str, tuple[int, str]]):
    """For each reason, a count and the message about the first. It is stored as JSON, for the next start to warn of."""

    def add(self, reason: str, message: str, count: int = 1) -> None:
        known, first = self.get(reason, (0, message))
        self[reason] = known + count, first

    def extend(self, others: dict[str, tuple[int, str]]) -> None:
        for reason, (count, message) in others.items():
            self.add(reason, message, count)

    def first(self) -> str:
        """The gravest message, or ""."""
        return next((self[reason][1] for reason in _WARNINGS if reason in self), "")

    def report(self) -> dict[str, int]:
        """Warn of each reason, and return the counts."""
        for reason, (count, message) in self.items():
            warnings.warn(f"{_WARNINGS[reason].format(count)} The first: {message}", stacklevel=4)
        return {reason: count for reason, (count, _) in self.items()}
