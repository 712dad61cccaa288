"""What kind of file some bytes start, so that a message can name a file that was given by mistake."""

import codecs
import re

PARQUET, ARROW, ZIP = "a Parquet file", "an Arrow file", "a zip archive, such as an .npz"
HDF5, SAFETENSORS, MDS = "an HDF5 file", "a safetensors file", "a shard of Mosaic's MDS"
AUDIO, IMAGE, TEXT, JSON = "audio", "an image", "text", "JSON"
NPY, PICKLE, TORCH = "a NumPy array", "a pickle", "a file of torch.save"
MEGATRON_INDEX, LFS_POINTER = "a Megatron index", "a pointer of Git LFS"

# Raw tokens may start with any two bytes, so every signature fixes at least four.
_SIGNATURES = {
    NPY: rb"\x93NUMPY",
    TORCH: rb"PK\x03\x04.{26}[^/]{0,255}/data\.pkl|\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",
    PICKLE: rb"\x80[\x04\x05]\x95.{4}\0{4}[\]}(\x8c]|\x80[\x02\x03]([\]}]q\0[(X\]}c]|c(numpy|torch))",
    MEGATRON_INDEX: rb"MMIDIDX\0\0|TNTIDX\0\0",
    LFS_POINTER: rb"version https://git-lfs",
    PARQUET: rb"PAR1",
    ARROW: rb"ARROW1|\xff{4}.{2}\0\0\x10\0\0\0",
    ZIP: rb"PK\x03\x04",
    HDF5: rb"\x89HDF\r\n",
    SAFETENSORS: rb'.{4}\0{4}\{"',
    "an SQLite database": rb"SQLite format 3",
    "a packed dataset of lit-gpt": rb"LITPKDS",
    AUDIO: rb"(RIFF|RF64).{4}WAVE|fLaC|OggS|ID3[\x02-\x04]\0|NIST_1A|FORM.{4}AIF",
    IMAGE: rb"\x89PNG|\xff\xd8\xff[\xe0\xe1\xdb]|GIF8[79]a|RIFF.{4}WEBP",
}
_PATTERNS = {kind: re.compile(signature, re.DOTALL) for kind, signature in _SIGNATURES.items()}
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f\ufffd]")
_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\d\[{"])')


def binary_kind(head: bytes) -> str:
    """The kind that has this signature, or ""."""
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.match(head)), "")


def text_kind(head: bytes) -> str:
    """JSON or TEXT if the bytes start some UTF-8 text, or else ""."""
    text = codecs.getincrementaldecoder("utf-8-sig")("replace").decode(head)
    if not text or _CONTROL.search(text):
        return ""
    return JSON if _JSON.match(text) else TEXT
