"""What the columns of a Parquet file of speech mean, and the lines that all but the clips' bytes make."""

import json
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tarred_datasets.catalogs.nemo.fields import file_id
from tarred_datasets.catalogs.nemo.listed import AUDIO
from tarred_datasets.catalogs.nemo.matching import AUDIO_EXTENSIONS
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.parquet.reading import by_row, leaves_of
from tarred_datasets.storage import urls

_TEXT_COLUMNS = (
    *("text", "transcript", "transcription", "sentence", "normalized_text", "text_normalized"),
    *("txt", "wrd", "words", "raw_text", "tgt_text"),
)
_NAME_COLUMNS = (FILE_ID, "id", "key", "__key__")
_MEANT_OTHERWISE = ("audio_filepath", "duration", "context_duration", "offset", "shard_id", "text_filepath", FILE_ID)


class ClipColumn(NamedTuple):
    """A column of audio, and its leaves. A plain column of bytes has none for paths."""

    name: str
    bytes_leaf: str
    path_leaf: str | None
    is_list: bool


def clip_columns(parquet: pq.ParquetFile, location: str) -> list[ClipColumn]:
    """The main one comes first: `audio`, or else the first in the file."""
    features, leaves, found = _features(parquet), leaves_of(parquet), []
    for field in parquet.schema_arrow:
        is_list = _is_list(field.type)
        kind = field.type.value_type if is_list else field.type
        own = [leaf for leaf in leaves if f"{leaf}.".startswith(f"{field.name}.")]
        if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            if _feature(features.get(field.name)).get("_type") in ("Audio", None) and field.name != "image":
                parts = {leaf.rpartition(".")[2]: leaf for leaf in own}
                found.append(ClipColumn(field.name, parts["bytes"], parts.get("path"), is_list))
        elif _is_bytes(kind) and (AUDIO in field.name.lower() or field.name.lower() in AUDIO_EXTENSIONS):
            found.append(ClipColumn(field.name, own[0], None, is_list))
    found.sort(key=lambda column: (column.is_list, column.name != AUDIO))
    if not found or found[0].is_list:
        raise ManifestError(
            f"{location} has no column with one audio file to a row; its columns are {', '.join(leaves):.300}. Write "
            "it with `datasets` after cast_column('audio', Audio()), which also encodes arrays of samples. For a "
            "table of text, see `tarred pack-text`."
        )
    return found


def read_lines(parquet: pq.ParquetFile, clips: list[ClipColumn], location: str) -> dict[str, Any]:
    """The columns by name, without a `duration` of ours. That of a clip has its path, or else a name."""
    features, leaves = _features(parquet), leaves_of(parquet)
    with_bytes = {field.name for field in parquet.schema_arrow if _has_bytes(field.type)}
    names = [name for name in parquet.schema_arrow.names if name not in with_bytes | {clip.name for clip in clips}]
    wanted = [leaf for leaf in leaves if leaf in names or any(leaf.startswith(f"{name}.") for name in names)]
    table = parquet.read(wanted + [clip.path_leaf for clip in clips if clip.path_leaf], use_threads=False)
    table.validate(full=True)
    lines: dict[str, Any] = {}
    for name in names:
        lines |= _described(name, table[name], features.get(name))
    lines |= _beside_the_clip(lines)
    texts = {name.lower(): name for name in sorted(lines) if _is_text(lines[name].type)}
    if text := next((texts[name] for name in _TEXT_COLUMNS if name in texts), None):
        lines["text"] = lines[text]
    count = parquet.metadata.num_rows
    paths = {clip.name: by_row(table[clip.name]) if clip.path_leaf else [[None]] * count for clip in clips}
    ids = _file_ids(lines, [path for (path,) in paths[clips[0].name]], location)
    lines = {f"source_{name}" if name in _MEANT_OTHERWISE else name: column for name, column in lines.items()}
    for clip in clips:
        named = [[path or f"{own}.{clip.name}" for path in row] for own, row in zip(ids, paths[clip.name], strict=True)]
        lines[clip.name] = named if clip.is_list else [path for (path,) in named]
        if clip.path_leaf and clip is not clips[0]:  # So that `select` can tell which rows have this clip.
            present = table[clip.name].is_valid().to_pylist()
            lines[clip.name] = [
                own if is_there else None for own, is_there in zip(lines[clip.name], present, strict=True)
            ]
    main = lines.pop(AUDIO) if clips[0].name == AUDIO else lines[clips[0].name]
    return lines | {FILE_ID: ids, "audio_filepath": main}


def _described(name: str, column: pa.ChunkedArray, feature: Any) -> dict[str, Any]:
    """A `ClassLabel` gives its names, and its numbers as `NAME_index`. Its -1 stands for no label."""
    if isinstance(column.type, pa.BaseExtensionType):
        column = pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
    labels = _feature(feature).get("names")
    if not (isinstance(labels, list) and _feature(feature).get("_type") == "ClassLabel"):
        return {name: column.cast(pa.large_string()) if _is_text(column.type) else column}
    known = dict(enumerate(map(str, labels)))
    if _is_list(column.type):
        named = pa.array([row and list(map(known.get, row)) for row in column.to_pylist()], pa.list_(pa.string()))
    else:
        named = pa.array(map(known.get, column.to_pylist()), pa.large_string())
    return {name: named, f"{name}_index": column}


def _beside_the_clip(lines: dict[str, Any]) -> dict[str, Any]:
    """Parquet that was made from WebDataset has each clip's X.json in one column. Its keys yield to other columns."""
    if "json" not in lines or not pa.types.is_struct(lines["json"].type):
        return {}
    found: dict[str, Any] = {}
    for field, column in zip(lines["json"].type, lines["json"].flatten(), strict=True):
        found |= {} if field.name in (*lines, AUDIO) else _described(field.name, column, None)
    return found


def _file_ids(lines: dict[str, Any], paths: list[Any], location: str) -> list[str]:
    """From the clip's path. A row without one goes by its ID, or else by its file and its number there."""
    stem = file_id(urls.base_name(location))
    given = next((lines[name].to_pylist() for name in _NAME_COLUMNS if name in lines), [None] * len(paths))
    return [
        file_id(path) if path else f"{stem}-{row}" if own is None else str(own)
        for row, (path, own) in enumerate(zip(paths, given, strict=True))
    ]


def _features(parquet: pq.ParquetFile) -> dict[str, Any]:
    """What `datasets` says of each column. Other writers say nothing."""
    try:
        return dict(json.loads(parquet.schema_arrow.metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}


def _feature(feature: Any) -> dict[str, Any]:
    """That of the items, for a list in any of the ways that `datasets` has written one."""
    if isinstance(feature, list) and feature:
        feature = feature[0]
    feature = feature.get("feature", feature) if isinstance(feature, dict) else None
    return feature if isinstance(feature, dict) else {}


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return str(kind) in ("string", "large_string", "string_view")


def _is_bytes(kind: pa.DataType) -> bool:
    return str(kind) in ("binary", "large_binary", "binary_view")


def _has_bytes(kind: pa.DataType) -> bool:
    return _is_bytes(kind) or any(_has_bytes(kind.field(at).type) for at in range(kind.num_fields))
