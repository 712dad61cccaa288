"""A dataset that could be read where it is, in any layout."""

from tarred_datasets.catalogs.folders import Located
from tarred_datasets.catalogs.nemo.matching import whole_recording
from tarred_datasets.errors import ManifestError, ShardError
from tarred_datasets.packing.clips import ClipBytes
from tarred_datasets.packing.gathering import Gathered
from tarred_datasets.packing.paths import Found
from tarred_datasets.packing.walking import each_row, portable
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member


def gather_dataset(located: Located, gathered: Gathered) -> None:
    rows = located.rows()
    gathered.inputs += [shard.location for shard in located.shards.shards]
    gathered.filtered.update(rows.filtered)
    gathered.faults += located.missing_shards(rows)
    with OpenFiles() as files:
        for row in each_row(rows):
            try:
                member = rows.member(row, files)
                gathered.add(gathered.renamed(portable(rows, row)), f"{member}", _found(member))
            except (ShardError, ManifestError) as error:
                gathered.faults.append(str(error))


def _found(member: Member) -> Found:
    name = whole_recording(member.name)
    return Found(name, ClipBytes(member.file, name, member.start, member.size, None, member.crc))
