"""What `torch.save` writes, as a zip or in the legacy format, read without `torch.load`.

Before torch 2.10, even `weights_only=True` can be made to run code. Here the pickle only notes which tensors it wants.
They are built once it has ended, from arguments that are checked, so it never gets hold of an object of torch's.
"""

import collections
import io
import math
import sys
import zipfile
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from tarred_datasets.formats import pickles
from tarred_datasets.formats.pickles import Postponed
from tarred_datasets.storage.member import Member

_LEGACY_MAGIC, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_COUNT_BYTES = 8
_ALWAYS_ALLOWED_BYTES, _MOST_EXPANSION = 256 << 20, 200
_APPENDED = "as when several values are saved to one file"

_STORAGE_TYPES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}
_DTYPES = {name: kind for name, kind in vars(torch).items() if isinstance(kind, torch.dtype) and name[0] != "q"}
_COMPRESSED_LAYOUTS = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_LAYOUTS = {str(layout): layout for layout in (torch.strided, torch.sparse_coo, *_COMPRESSED_LAYOUTS)}


def load_tensors(member: Member) -> Any:
    """Tensors, on the CPU, and the plain data around them."""
    data = member.read()
    with pickles.reporting(member, "file of torch.save"):
        return _from_zip(data) if data.startswith(b"PK\x03\x04") else _from_legacy(data)


def pickled_tensor_names(data: bytes) -> dict[tuple[str, str], object]:
    """The globals that a plain pickle of tensors uses. Each storage is a file in the legacy format within it."""
    return _names(data, "little") | {("torch.storage", "_load_from_bytes"): _postponing(cache(_embedded_storage))}


def _embedded_storage(data: bytes) -> torch.Tensor:
    flat: torch.Tensor = _from_legacy(bytes(memoryview(data)))
    _check_flat(flat)
    return flat


def _from_zip(data: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if (claimed := sum(entry.file_size for entry in entries.values())) > _most_bytes(data):
            raise ValueError(f"its records claim {claimed} bytes")
        if start := min((entry.header_offset for entry in archive.infolist()), default=0):
            raise ValueError(f"its last archive starts at byte {start}, {_APPENDED}")
        if "constants.pkl" in entries:
            raise pickles.Forbidden("a TorchScript program")

        def read(name: str) -> bytes:
            entry = entries[name]
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"its record {name!r:.40} is compressed in a way that torch does not read")
            if not entry.CRC:  # torch can be told to write none, and zipfile checks only one that is there.
                del entry.CRC
            with archive.open(entry) as record:
                return record.read(entry.file_size)

        byte_order = read("byteorder").decode() if "byteorder" in entries else "little"
        if byte_order not in ("little", "big"):
            raise ValueError(f"its byte order is {byte_order!r:.40}")
        storages = _Storages(lambda key: read(f"data/{key}"), byte_order)
        value, _ = pickles.read(read("data.pkl"), 0, _names(data, byte_order), storages.refer)
        return pickles.resolve(value)


def _from_legacy(data: bytes) -> Any:
    """Five pickles in a row, and then each storage as its count of values and their bytes."""
    magic, at = pickles.read(data)
    if magic != _LEGACY_MAGIC:
        raise ValueError("it starts neither as a zip nor with torch's magic number")
    version, at = pickles.read(data, at)
    if version != _LEGACY_VERSION:
        raise ValueError(f"its version is not {_LEGACY_VERSION}")
    _writers_system, at = pickles.read(data, at)
    contents: dict[str, memoryview] = {}
    storages = _Storages(contents.__getitem__, "little")
    value, at = pickles.read(data, at, _names(data, "little"), storages.refer)
    keys, at = pickles.read(data, at)
    for key in keys:
        start = at + _COUNT_BYTES
        at = start + int.from_bytes(data[at:start], "little") * storages.dtypes[key].itemsize
        if at > len(data):
            raise ValueError(f"it ends at byte {len(data)}, inside a storage that runs to {at}")
        contents[key] = memoryview(data)[start:at]
    if at < len(data):
        raise ValueError(f"it goes on after byte {at}, {_APPENDED}")
    return pickles.resolve(value)


def _most_bytes(data: bytes) -> int:
    return max(_ALWAYS_ALLOWED_BYTES, _MOST_EXPANSION * len(data))


class _Storages:
    """The storages of one file, as flat tensors. Each is read once, so views of it still share their memory."""

    def __init__(self, read: Callable[[str], bytes | memoryview], byte_order: str) -> None:
        self.dtypes: dict[str, torch.dtype] = {}
        self._read = read
        self._swapped = byte_order != sys.byteorder
        self._known: dict[str, Postponed] = {}

    def refer(self, reference: Any) -> Postponed:
        tag, kind, key, _device, count, *view = reference
        dtype = pickles.resolve(kind) if type(kind) is Postponed and not kind.arguments else None
        if tag != "storage" or any(view) or not isinstance(dtype, torch.dtype) or type(key) is not str:
            raise pickles.Forbidden("a reference to something other than a whole storage")
        _check_counts(count)
        if self.dtypes.setdefault(key, dtype) != dtype and count:
            raise ValueError(f"its storage {key!r:.40} has two types")
        if not count:
            return Postponed(partial(torch.empty, 0, dtype=dtype, device="cpu"))
        return self._known.setdefault(key, Postponed(self._load, key, count))

    def _load(self, key: str, count: int) -> torch.Tensor:
        dtype, content = self.dtypes[key], np.frombuffer(self._read(key), np.uint8)
        if len(content) != count * dtype.itemsize:
            raise ValueError(f"its storage {key!r:.40} has {len(content)} bytes for {count} values of {dtype}")
        if dtype == torch.bool:
            content = np.minimum(content, 1)  # torch's kernels take it that a bool is 0 or 1.
        flat = torch.empty(len(content), dtype=torch.uint8, device="cpu")
        flat.numpy()[:] = content
        return _in_other_byte_order(flat, dtype) if self._swapped else flat.view(dtype)


def _in_other_byte_order(flat: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    width = dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize
    return flat.view(-1, width).flip(1).reshape(-1).view(dtype)


def _check_counts(*counts: object) -> None:
    if not all(type(count) is int and 0 <= count < 1 << 63 for count in counts):
        raise ValueError("a size, offset or stride is not a whole number from 0 to 2**63")


def _tensor(
    most_bytes: int,
    flat: torch.Tensor,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool = False,
    _hooks: object = None,
    flags: dict[str, bool] | None = None,
) -> torch.Tensor:
    _check_flat(flat)
    if type(shape) not in (tuple, torch.Size) or type(strides) is not tuple or not len(shape) == len(strides) <= 64:
        raise ValueError("a tensor's shape and strides do not match")
    _check_counts(offset, *shape, *strides)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and last >= len(flat):
        raise ValueError(f"a tensor reaches value {last} of a storage that has {len(flat)}")
    # With strides of 0, one stored value can stand for any number of them.
    if math.prod(filter(None, shape)) * flat.element_size() > most_bytes:
        raise ValueError(f"a tensor of shape {tuple(shape)} is far larger than the file")
    tensor = flat.as_strided(shape, strides, offset)
    if flags and flags.get("conj"):
        tensor = tensor.conj()
    if flags and flags.get("neg"):
        tensor = torch._neg_view(tensor)
    return tensor.detach().requires_grad_(requires_grad)


def _check_flat(flat: object) -> None:
    if type(flat) is not torch.Tensor or flat.layout != torch.strided or flat.stride() != (1,) or flat.storage_offset():
        raise ValueError("a tensor has no storage")


def _sparse(layout: torch.layout, parts: tuple[Any, ...]) -> torch.Tensor:
    count = 2 if layout == torch.sparse_coo else 3
    tensors, shape = parts[:count], _size(parts[count])
    if not all(type(tensor) is torch.Tensor and tensor.layout == torch.strided for tensor in tensors):
        raise ValueError("a sparse tensor is not made of dense ones")
    if layout == torch.sparse_coo:
        indices, values = tensors
        coalesced = parts[3] if len(parts) > 3 else None
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=coalesced)
    compressed, plain, values = tensors
    return torch.sparse_compressed_tensor(compressed, plain, values, shape, layout=layout, check_invariants=True)


def _size(sizes: tuple[int, ...]) -> torch.Size:
    if type(sizes) not in (tuple, list, torch.Size) or len(sizes) > 64 or any(type(size) is not int for size in sizes):
        raise ValueError("a torch.Size is not a few whole numbers")
    return torch.Size(sizes)


def _parameter(tensor: torch.Tensor, requires_grad: bool, _hooks: object, attributes: Any = None) -> torch.Tensor:
    if type(tensor) is not torch.Tensor:
        raise ValueError("a parameter is not made of a tensor")
    return _with_attributes(torch.nn.Parameter(tensor, requires_grad), attributes)


def _with_attributes(tensor: torch.Tensor, attributes: dict[str, Any] | None) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or not isinstance(attributes, dict | None):
        raise pickles.Forbidden("a subclass of Tensor")
    for name, value in (attributes or {}).items():
        if hasattr(type(tensor), name):
            raise pickles.Forbidden(f"a change to a tensor's {name!r:.40}")
        setattr(tensor, name, value)
    return tensor


def _postponing(build: Callable[..., Any]) -> pickles.Name:
    return pickles.Name(partial(Postponed, build))


def _constant(value: object) -> Postponed:
    return Postponed(lambda: value)


_NAMES: dict[tuple[str, str], object] = {
    **{("torch", name): _constant(kind) for name, kind in _DTYPES.items()},
    **{
        (module, f"{name}Storage"): _constant(kind)
        for name, kind in _STORAGE_TYPES.items()
        for module in ("torch", "torch.cuda")
    },
    **{(module, "complex"): _postponing(complex) for module in ("builtins", "__builtin__")},
    ("collections", "Counter"): _postponing(lambda counts: collections.Counter(dict.copy(counts))),
    ("collections", "OrderedDict"): pickles.Name(pickles.Ordered),
    ("collections", "defaultdict"): pickles.Name(lambda _factory=None: {}),
    **{(module, "list"): pickles.Name(None) for module in ("builtins", "__builtin__")},  # A defaultdict's factory.
    ("tokenizers", "Encoding"): pickles.Wrapped,
    ("transformers.tokenization_utils_base", "BatchEncoding"): pickles.Wrapped,
    ("torch", "Size"): _postponing(_size),
    ("torch", "Tensor"): pickles.Name(None),  # It is only ever an argument.
    ("torch", "device"): _postponing(torch.device),
    ("torch.serialization", "_get_layout"): _postponing(_LAYOUTS.__getitem__),
    ("torch.storage", "UntypedStorage"): _constant(torch.uint8),
    ("torch._tensor", "_rebuild_from_type_v2"): pickles.Name(
        lambda rebuild, _type, arguments, attributes: Postponed(_with_attributes, rebuild(*arguments), attributes)
    ),
    ("torch._utils", "_rebuild_parameter"): _postponing(_parameter),
    ("torch._utils", "_rebuild_parameter_with_state"): _postponing(_parameter),
    ("torch._utils", "_rebuild_sparse_tensor"): _postponing(_sparse),
}


def _names(data: bytes, byte_order: str) -> dict[tuple[str, str], object]:
    tensor = partial(_tensor, _most_bytes(data))

    def from_bytes(flat: torch.Tensor, *arguments: Any) -> torch.Tensor:
        """The newer dtypes have no type of storage, so each tensor names its own."""
        offset, shape, strides, requires_grad, hooks, dtype, *flags = arguments
        _check_flat(flat)
        if not isinstance(dtype, torch.dtype) or dtype == torch.bool:
            raise ValueError("a tensor of untyped storage has no fitting dtype")
        if byte_order != sys.byteorder and dtype.itemsize > 1:
            raise pickles.Forbidden(f"{dtype} in the byte order of another machine")
        typed = flat.view(dtype) if len(flat) else flat.new_empty(0, dtype=dtype)
        return tensor(typed, offset, shape, strides, requires_grad, hooks, *flags)

    return _NAMES | {
        ("torch._utils", "_rebuild_tensor"): _postponing(tensor),
        ("torch._utils", "_rebuild_tensor_v2"): _postponing(tensor),
        ("torch._utils", "_rebuild_tensor_v3"): _postponing(from_bytes),
    }
