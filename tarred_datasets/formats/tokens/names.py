"""What the name of a file or a member says about its content."""

import posixpath
import re

from tarred_datasets.formats import signatures
from tarred_datasets.storage.patterns import COMPRESSED_SUFFIXES

PICKLES, TENSORS = (".pkl", ".pickle", ".pyd"), (".pt", ".pth")
JSON_LINES = (".jsonl", ".ndjson")
JSONS = (".json", *JSON_LINES)
DECODED = (*PICKLES, *TENSORS, *JSONS)
ARRAYS = (".npy", ".bin", ".raw", ".dat", ".ds")

_FOREIGN = {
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
_LITDATA_CHUNK = re.compile(r"chunk-\d+-\d+(\.\w+)?\.bin")
_SIDE_FILE = re.compile(
    r"\..*|(readme|license|notice)(\.\w+)?|_success|meta\.pkl|manifest\.jsonl?|merges\.txt|metadata(\..*)?\.json"
    r"|(meta|index|config|state|stats|vocab|dataset_info|tokenizer|tokenizer_config|special_tokens_map)\.json"
    r"|.*\.(md|py|sh|ipynb|ya?ml|toml|log|lock|model|vocab|crc|md5|sha256)"
)
_OTHER_FIELD = re.compile(r"(?:.*\.)?(labels?|(?:\w+_)?masks?|position_ids|token_type_ids|borders)\.\w+")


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


def foreign_kind(name: str, field: str | None) -> str:
    """What the file is, if its name says that it is data and no tokens. Otherwise ""."""
    base = plain_name(name)
    if _LITDATA_CHUNK.fullmatch(base):
        return "a chunk of LitData"
    if (other := _OTHER_FIELD.fullmatch(base)) and other[1] != field:
        return f"the {other[1]} of some tokens"
    return _KIND_BY_SUFFIX.get(posixpath.splitext(base)[1], "")


def refusal(what: object, kind: str) -> str:
    """The message for a file of a kind that is not read."""
    if kind in (signatures.TEXT, signatures.JSON):
        remedy = "Tokenize it with `tarred pack-text`."
    elif kind == signatures.AUDIO:
        remedy = "Read speech with td.AudioDataset."
    elif kind in (signatures.PARQUET, signatures.ARROW, signatures.MDS):
        remedy = "Pack its texts or token IDs with td.pack_text."
    else:
        remedy = "If it holds tokens, save them as .npy, or pack them with td.pack_text."
    return f"{what} is {kind}, which is not read as tokens. {remedy}"
