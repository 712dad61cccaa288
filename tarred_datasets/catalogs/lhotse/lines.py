"""A cut as a manifest line: where its audio lies, and what its supervisions and custom fields say."""

import math
from collections.abc import Collection
from typing import NamedTuple

from tarred_datasets.audio.decode import as_seconds
from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS, PATH_KEYS, TRACKS, OwnKeys, is_set, number
from tarred_datasets.catalogs.nemo.pages import SKIPME
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.storage import urls

RECORDING = "recording"

_RENDER = "Store its samples with Lhotse's CutSet.save_audios or CutSet.to_shar."
_REMEDIES = {
    "MixedCut": "Store its samples with Lhotse's CutSet.save_audios, or mix noise in with an augmentor.",
    "PaddingCut": "Leave it out, since batches are padded as they are made.",
}
_OF_SUPERVISIONS = {"language": "lang", "speaker": "speaker", "gender": "gender"}
_PLACING = frozenset(
    [FILE_ID, "audio_filepath", "audio_filename", "duration", "offset", "shard_id", CHANNEL_PATHS, TRACKS]
)


class Unsupported(Exception):
    """A cut that is not read. `kind` names what it is, as in "a MixedCut", and `remedy` is a sentence."""

    def __init__(self, kind: str, remedy: str) -> None:
        super().__init__(f"{kind}. {remedy}")
        self.kind = kind


class CutLine(NamedTuple):
    """`clips` are the keys of its further clips, and `unread` the custom fields whose data is not read."""

    record: Record
    clips: list[str]
    unread: list[str]


class _Files(NamedTuple):
    """One file or one for each channel, and the channels to take of a file that has others too."""

    paths: list[str]
    channels: list[int] | None = None


def is_cut(record: Record) -> bool:
    return str(record.get("type")).endswith("Cut") and "id" in record and "audio_filepath" not in record


def is_recording(value: object) -> bool:
    return isinstance(value, dict) and {"id", "sources", "sampling_rate"} <= value.keys()


def is_placeholder(recording: Record) -> bool:
    """Whether its samples are in a tar of a Shar."""
    return any(source["type"] == "shar" for source in recording["sources"])


def line_of(cut: Record, in_tars: Collection[str]) -> CutLine:
    """`in_tars` are the fields whose audio is in a tar of the cut's shard. The cut's ID stands for their path."""
    try:
        return _line_of(cut, in_tars)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise Unsupported("a malformed cut", f"Write it again with Lhotse: {fault}.") from None


def _line_of(cut: Record, in_tars: Collection[str]) -> CutLine:
    if "type" not in cut and not cut.keys().isdisjoint(PATH_KEYS):
        raise Unsupported("a line of a NeMo manifest", "Open that manifest apart, and join the two in a td.Mix.")
    if (kind := cut["type"]) not in ("MonoCut", "MultiCut", "Cut"):
        raise Unsupported(f"a {kind}", _REMEDIES.get(kind, "Only a MonoCut or a MultiCut can be read."))
    custom, supervisions = dict(cut.get("custom") or {}), cut.get("supervisions") or []
    own = {FILE_ID: str(cut["id"]), **_placed(cut, RECORDING in in_tars), **_supervised(supervisions)}
    keys = [*(key for key, value in custom.items() if is_recording(value)), *in_tars]
    clips, unread = [], []
    for key in dict.fromkeys(key for key in keys if key != RECORDING):
        try:
            own |= _further_clip(key, custom, own[FILE_ID] if key in in_tars else None)
            clips.append(key)
        except Unsupported:  # Most datasets never ask for it, so it does not cost the cut.
            unread.append(key)
    for key, value in (_shared([one.get("custom") or {} for one in supervisions]) | custom).items():
        if is_recording(value) or _is_stored_array(value):
            unread += [key] if key not in keys else []
        elif key not in own and key not in _PLACING:
            own[key] = is_set(value) if key == SKIPME else value
        elif value != own.get(key):  # Cuts that were made from NeMo's manifests carry their old lines.
            own[f"custom_{key}"] = value
    return CutLine(own, clips, unread)


def _placed(cut: Record, is_in_tar: bool) -> Record:
    if not (recording := cut.get(RECORDING)):
        kind = "a cut with only features" if cut.get("features") else "a cut without a recording"
        raise Unsupported(kind, "Stored features are not read. Give cuts that have their recordings.")
    start, source = _seconds(cut, "start"), _Files([str(cut["id"])])
    if not is_in_tar:
        source = _source(recording, cut["channel"])
    elif is_placeholder(recording):
        source = source._replace(channels=_chosen(recording["sources"][0]["channels"], cut["channel"]))
    else:  # The tar was added to these cuts later, and has just the cut's part of the recording.
        start = 0.0
    rate, duration = recording["sampling_rate"], _seconds(cut, "duration")
    if not _frames(duration, rate):
        raise Unsupported("a cut of no samples", "Remove it.")
    line = {"audio_filepath": source.paths[0], "duration": _exact(duration, rate), "recording_id": recording["id"]}
    # An offset marks a segment. A line without one claims its whole file.
    if start or abs(recording["duration"] - duration) * rate >= 1:
        line["offset"] = _exact(start, rate)
    if len(source.paths) > 1:
        line[CHANNEL_PATHS] = source.paths
    return line if source.channels is None else line | {TRACKS: source.channels}


def _further_clip(key: str, custom: Record, name_in_tar: str | None) -> Record:
    source = _Files([name_in_tar]) if name_in_tar else _source(custom[key], custom.get(f"{key}_channel_selector"))
    line: Record = {key: source.paths if len(source.paths) > 1 else source.paths[0]}
    own = OwnKeys.of(key)
    if custom.get(f"{key}_unaligned"):
        line |= {own.offset: 0.0, own.duration: 0.0}
    return line if source.channels is None else line | {own.tracks: source.channels}


def _source(recording: Record, channels: int | list[int] | None) -> _Files:
    if transforms := recording.get("transforms"):
        names = " and ".join(dict.fromkeys(transform["name"] for transform in transforms))
        remedy = f"{_RENDER} Or remove the transform, and use the dataset's sample_rate or augmentor."
        raise Unsupported(f"a cut whose recording has the transform {names}", remedy)
    every = [channel for source in recording["sources"] for channel in source["channels"]]
    wanted = every if channels is None else _listed(channels)
    if lacking := set(wanted) - set(every):
        raise ValueError(f"its recording has no channel {min(lacking)}")
    sources = [source for source in recording["sources"] if set(source["channels"]) & set(wanted)]
    paths = list(map(_path, sources))
    if len(sources) == 1:
        return _Files(paths, _chosen(sources[0]["channels"], wanted))
    if not sources or any(len(source["channels"]) > 1 for source in sources):
        raise Unsupported("a cut over several files that have several channels", _RENDER)
    return _Files(paths)


def _path(source: Record) -> str:
    kind, path = source["type"], source["source"]
    if kind == "shar":
        raise Unsupported("a cut of a Shar without its tar", "Give the Shar's folder, or its 'recording' field too.")
    if kind == "command" or (kind in ("file", "url") and path.startswith(urls.PIPE)):
        raise Unsupported("a cut whose source is a command", f"Commands in manifests are never run. {_RENDER}")
    if kind not in ("file", "url"):
        raise Unsupported(f"a cut whose source has the type {kind!r}", _RENDER)
    return str(path)


def _chosen(held: list[int], wanted: int | list[int]) -> list[int] | None:
    """The places of the wanted channels in a file, in the file's order as Lhotse gives them, or None for all."""
    if not (places := [at for at, channel in enumerate(held) if channel in _listed(wanted)]):
        raise ValueError(f"its recording has no channel {wanted}")
    return places if len(places) < len(held) else None


def _listed(channels: int | list[int]) -> list[int]:
    return channels if isinstance(channels, list) else [channels]


def _supervised(supervisions: list[Record]) -> Record:
    texts = [str(one["text"]) for one in supervisions if one.get("text") is not None]
    shared = _shared(supervisions)
    line: Record = {"text": " ".join(filter(None, texts))} if texts else {}
    line |= {ours: shared[theirs] for theirs, ours in _OF_SUPERVISIONS.items() if theirs in shared}
    return line | {"supervisions": supervisions}


def _shared(records: list[Record]) -> Record:
    """The keys on whose value all records that have them agree."""
    if len(records) == 1:
        return records[0]
    merged = {key: value for record in records for key, value in record.items()}
    return {key: value for key, value in merged.items() if all(one.get(key, value) == value for one in records)}


def _is_stored_array(value: object) -> bool:
    return isinstance(value, dict) and ("storage_type" in value or {"array", "temporal_dim"} <= value.keys())


def _seconds(cut: Record, key: str) -> float:
    if (seconds := number(cut[key])) is None or math.isnan(seconds):
        raise ValueError(f"its {key} is {cut[key]!r}")
    return seconds


def _frames(seconds: float, rate: int) -> int:
    """Lhotse rounds to the nearest sample, and a half up."""
    return math.floor(round(seconds * rate, 8) + 0.5)


def _exact(seconds: float, rate: int) -> float:
    """The seconds that give Lhotse's count of samples when truncated, as ours are: these, if they do."""
    frames = _frames(seconds, rate)
    return seconds if int(seconds * rate) == frames else as_seconds(frames, rate)
