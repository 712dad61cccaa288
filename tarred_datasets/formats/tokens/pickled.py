"""What pickles of tokens hold besides plain data: tensors, ragged arrays, `array.array` and `BatchEncoding`.

As everywhere, no name is imported. Each stands for a function here that gives a list, a dict or a numeric array.
"""

from typing import Any

import numpy as np

from tarred_datasets.formats import pickles
from tarred_datasets.formats.pickles import Name, Postponed, Wrapped
from tarred_datasets.formats.torch_files import pickled_tensor_names
from tarred_datasets.storage.member import Member

# In the order of the codes that `array.array` pickles.
_MACHINE_TYPES = ["u1", "i1", *(f"{order}{kind}{size}" for size in "248" for kind in "ui" for order in "<>")]


def unpickle_tokens(member: Member, trust: bool) -> Any:
    if trust:
        return pickles.unpickle(member, trust=True)
    data = member.read()
    with pickles.reporting(member, "pickle"):
        return pickles.resolve(pickles.read(data, 0, pickled_tensor_names(data) | _NAMES)[0])


def _array_of_bytes(_class: object, _typecode: object, machine_type: int, data: bytes) -> Postponed:
    if type(data) is not bytes or machine_type not in range(len(_MACHINE_TYPES)):
        raise pickles.Forbidden("an array.array that is not of integers")
    return Postponed(np.frombuffer, data, _MACHINE_TYPES[machine_type])


def _instance(kind: object, *_: object) -> Wrapped:
    """Before protocol 2, this is how any object is made."""
    if kind is not Wrapped:
        raise pickles.Forbidden("an object of another class")
    return Wrapped()


_NAMES: dict[tuple[str, str], object] = {
    ("numpy", "dtype"): Name(pickles.type_or_objects),
    ("array", "array"): Name(lambda _typecode, values=(): values),
    ("array", "_array_reconstructor"): Name(_array_of_bytes),
    ("transformers.tokenization_utils_base", "BatchEncoding"): Wrapped,
    ("tokenizers", "Encoding"): Wrapped,
    ("copy_reg", "_reconstructor"): Name(_instance),
    ("__builtin__", "object"): Name(None),  # It is only ever an argument.
}
