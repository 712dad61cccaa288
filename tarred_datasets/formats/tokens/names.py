"""What the name of a file or a member says about its content."""

import posixpath
import re
from collections.abc import Iterable

from tarred_datasets.formats import signatures
from tarred_datasets.formats.tokens.options import FIELDS
from tarred_datasets.storage.patterns import COMPRESSED_SUFFIXES

PICKLES, TENSORS = (".pkl", ".pickle", ".pyd"), (".pt", ".pth")
JSON_LINES = (".jsonl", ".ndjson")
JSONS = (".json", *JSON_LINES)
DECODED = (*PICKLES, *TENSORS, *JSONS)
ARRAYS = (".npy", ".bin", ".raw", ".dat", ".ds")

_LONE_INDEX = "an index without an uncompressed .bin beside it"
_FOREIGN = {
    _LONE_INDEX: ".idx",
    "an index": ".index",
    signatures.PARQUET: ".parquet",
    signatures.ARROW: ".arrow .feather",
    signatures.ZIP: ".zip .npz",
    signatures.HDF5: ".h5 .hdf5",
    signatures.SAFETENSORS: ".safetensors",
    signatures.MDS: ".mds",
    signatures.TEXT: ".txt .text .csv .tsv",
    signatures.AUDIO: ".wav .flac .mp3 .ogg .opus .m4a .sph",
    signatures.IMAGE: ".jpg .jpeg .png .webp",
    "a TFRecord file": ".tfrecord .tfrecords",
}
_KIND_BY_SUFFIX = {suffix: kind for kind, suffixes in _FOREIGN.items() for suffix in suffixes.split()}
_SAMPLE_FIELD = re.compile(r"(?P<key>(?:.*/)?[^./]+)\.(?P<field>[A-Za-z]\w*)\.\w+(\.\w+)?")
_LITDATA_CHUNK = re.compile(r"chunk-\d+-\d+(\.\w+)?\.bin")
_SIDE_FILE = re.compile(
    r"\..*|(readme|license|notice)(\.txt|\.rst)?|_success|meta\.pkl|manifest\.jsonl?|merges\.txt|metadata(\..*)?\.json"
    r"|(meta|index|config|state|stats|vocab|dataset_info|tokenizer|tokenizer_config|special_tokens_map)\.json"
    r"|rows_[0-9a-f]{8}\.npy|.*\.(md|py|sh|ipynb|ya?ml|toml|log|lock|model|vocab|crc|md5|sha256|ds\.metadata)"
)
# Such as 0.attention_mask.npy, labels_07.npy, and the ..._shuffle_idx.npy that Megatron leaves beside its data.
_OTHER_FIELD = re.compile(
    r"(?:.*[._-])?(?<!with_)(?<!no_)"
    r"(?:(labels|masks?|position_ids|token_type_ids|borders|offsets|lengths)(?:[._-](?:part_)?\d+)?"
    r"|(label|len|lens|length|sizes|idx|index|indices))\.\w+"
)


def plain_name(name: str) -> str:
    """The last part of a path, in lower case and without the suffix of a compression."""
    base = posixpath.basename(name).lower()
    return base.rpartition(".")[0] if base.endswith(COMPRESSED_SUFFIXES) else base


def suffix_of(name: str) -> str:
    """ ".pkl" for "a/B.PKL.gz"."""
    return posixpath.splitext(plain_name(name))[1]


def is_side_file(name: str) -> bool:
    """Whether it is one of the files that tools leave beside their data, and holds none itself."""
    return _SIDE_FILE.fullmatch(plain_name(name)) is not None


def is_token_file(name: str) -> bool:
    return suffix_of(name) in (*DECODED, *ARRAYS)


def foreign_kind(name: str) -> str:
    """What the file is, if its name says that it is data and no tokens. Otherwise ""."""
    base = plain_name(name)
    if _LITDATA_CHUNK.fullmatch(base):
        return "a chunk of LitData"
    return _KIND_BY_SUFFIX.get(posixpath.splitext(base)[1], "")


def other_field(name: str, field: str | None) -> str:
    """What the file holds, if its name says that it is numbers about tokens that lie elsewhere. Otherwise ""."""
    found = _OTHER_FIELD.fullmatch(plain_name(name)) if is_token_file(name) else None
    held = (found[1] or found[2]) if found else ""
    return "" if field and field.endswith(held) else held


def beside_tokens(members: Iterable[str], field: str | None) -> set[str]:
    """Of a tar's members, the other fields of WebDataset samples that have one for tokens, as 0.input_ids.npy is."""
    wanted = FIELDS if field is None else (field,)
    keyed = [found for name in members if is_token_file(name) and (found := _SAMPLE_FIELD.fullmatch(name))]
    with_tokens = {found["key"] for found in keyed if found["field"] in wanted}
    return {found[0] for found in keyed if found["key"] in with_tokens and found["field"] not in wanted}


def why_unread(what: object, name: str, field: str | None) -> str:
    """The message for a file whose name says that it is data and no tokens. Otherwise ""."""
    if held := other_field(name, field):
        return f"{what} is taken for the {held} of other files' tokens, by its name. If it holds tokens, rename it."
    kind = foreign_kind(name)
    return refusal(what, kind) if kind else ""


def refusal(what: object, kind: str) -> str:
    """The message for a file of a kind that is not read."""
    if kind in (signatures.TEXT, signatures.JSON):
        remedy = "Tokenize it with `tarred pack-text`."
    elif kind == signatures.LFS_POINTER:
        remedy = "Fetch the file itself with `git lfs pull`."
    elif kind in (_LONE_INDEX, signatures.MEGATRON_INDEX):
        remedy = "If it is Megatron's, put its .bin there."
    elif kind == signatures.AUDIO:
        remedy = "Read speech with td.AudioDataset."
    elif kind in (signatures.PARQUET, signatures.ARROW, signatures.MDS):
        remedy = "Pack its texts or token IDs with td.pack_text."
    else:
        remedy = "If it holds tokens, save them as .npy, or pack them with td.pack_text."
    return f"{what} is {kind}, which is not read as tokens. {remedy}"
