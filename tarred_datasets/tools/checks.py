"""What is wrong with one shard and the lines that it should hold."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS
from tarred_datasets.catalogs.nemo.matching import Matcher, is_audio, match_with_links
from tarred_datasets.catalogs.sidecars import clips_of
from tarred_datasets.errors import ShardError
from tarred_datasets.formats import stored_index
from tarred_datasets.formats.tar_index import Index, scanned
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.tools.clip_checks import Checked, ClipCheck, Listed
from tarred_datasets.tools.findings import Finding


@dataclass
class ShardCheck:
    """Without a manifest, `lines` is None and every audio member is checked by itself."""

    shard: File
    lines: list[Listed] | None
    storage: Storage
    clips: ClipCheck

    def run(self) -> Checked:
        try:
            with OpenFiles() as files:
                return self._run(scanned(self.shard, self.storage), files)
        except ShardError as error:
            lost = (
                self.clips.finding("missing_member", f"{own.path!r} is lost with its shard.", own.line)
                for own in self.lines or ()
            )
            return Checked([self.clips.finding("damaged_tar", str(error)), *lost], damaged=True)

    def _run(self, index: Index, files: OpenFiles) -> Checked:
        result = Checked(members=len(index.names), damaged=bool(index.damage))
        found = result.findings
        if index.damage:
            found.append(self.clips.finding("damaged_tar", index.damage))
        for name, count in Counter(index.names).items():
            if count > 1:
                found.append(
                    self.clips.finding("duplicate", f"{self.shard.location} holds {name!r} {count} times.", -1, name)
                )
        files_count = len(index.names)
        index, users = self._users(index, found)
        linked = {index.starts[at] for at in range(files_count, len(index.names)) if users[at]}
        names_by_start = dict(zip(index.starts[:files_count], index.names, strict=False))
        stored = stored_index.load(self.shard, self.storage)
        sums, placed = {}, {}  # Its place tells a member from others of its name. One that has moved has only the name.
        if stored and stored.checksums:
            sums = dict(zip(stored.names, stored.checksums, strict=True))
            placed = dict(zip(zip(stored.names, stored.starts, strict=True), stored.checksums, strict=True))
        result.has_checksums = bool(sums)
        if stored is None and os.path.isfile(unread := stored_index.location_of(self.shard.location)):
            found.append(
                self.clips.finding("checksum", f"{unread} is damaged, or from a later release. Index the shard.")
            )
        if not index.damage:
            for name in sorted(sums.keys() - set(index.names)):
                found.append(
                    self.clips.finding("checksum", f"{self.shard.location} no longer holds {name!r}.", -1, name)
                )
        for at, place in enumerate(zip(index.names, index.starts, index.sizes, strict=True)):
            member = Member(files, index.file, *place)
            lines = [own for own in users[at] if not own.skipped]
            name = member.name if at < files_count else names_by_start[member.start]
            packed = placed.get((name, member.start), sums.get(name))
            if packed is not None and member.checksum() != packed:
                message = f"{member} has changed since it was packed."
                numbers = [own.line for own in lines] or [-1]
                found += [self.clips.finding("checksum", message, number, member.name) for number in numbers]
            elif lines:
                found += self.clips.check(member, lines, result)
            unlisted = not users[at] and at < files_count and member.start not in linked
            if unlisted and is_audio(member.name) and not member.name.startswith("__MACOSX/"):
                found.append(self.clips.finding("unlisted_member", f"No line lists {member}.", -1, member.name))
            files.confirm()
        return result

    def _users(self, index: Index, found: list[Finding]) -> tuple[Index, dict[int, list[Listed]]]:
        """The index, with any symbolic links that lines may name, and the lines of each member."""
        users = defaultdict[int, list[Listed]](list)
        if self.lines is None:
            clips = list(clips_of(index, OpenFiles()))
            has_transcripts = any(beside for _, beside in clips)
            for clip, beside in clips:
                if has_transcripts and not beside:
                    message = f"{clip} has no transcript beside it."
                    found.append(self.clips.finding("unlisted_member", message, -1, clip.name))
            for at, name in enumerate(index.names):
                if is_audio(name):
                    users[at].append(Listed(-1, name, math.nan, math.nan, False))
            return index, users
        index, members, faults = match_with_links([own.path for own in self.lines], index, self.shard.location)
        for at, own in enumerate(self.lines):
            users[members.item(at)].append(own._replace(skipped=own.skipped or at in faults))
            if at in faults and not own.skipped:
                kind = "ambiguous" if faults[at].ambiguous else "missing_member"
                found.append(self.clips.finding(kind, f"It lists {own.path!r}, {faults[at].why}", own.line))
        if any(own.further for own in self.lines):
            found += self._add_further(self.lines, index, users)
        return index, users

    def _add_further(self, lines: list[Listed], index: Index, users: dict[int, list[Listed]]) -> Iterator[Finding]:
        """A key names clips if it does in any of the shard's lines. Others may say where a clip once came from."""
        matcher, keys = Matcher(index.names), {CHANNEL_PATHS}
        absent: list[tuple[str, str, int]] = []
        for own in lines:
            for key, path, offset, duration in own.further:
                places = matcher.candidates(path)
                if len(places) != 1 or (path != index.names[places[0]] and places == matcher.candidates(own.path)):
                    absent += [] if own.skipped or path == own.path else [(key, path, own.line)]
                elif path != own.path:
                    keys.update([key] if path == index.names[places[0]] else [])
                    users[places[0]].append(Listed(own.line, path, offset, duration, own.skipped, is_further=True))
        for key, path, line in absent:
            if key in keys:
                message = f"It lists {path!r} as a further clip, which {self.shard.location} does not hold."
                yield self.clips.finding("missing_member", message, line)
