"""What pickles of tokens hold besides plain data: tensors, ragged arrays, `array.array` and `BatchEncoding`.

As everywhere, no name is imported. Each stands for a function here that gives a list, a dict or a numeric array.
"""

from typing import Any

import numpy as np

from tarred_datasets.errors import DecodeError
from tarred_datasets.formats import pickles
from tarred_datasets.formats.pickles import Name, Postponed, Wrapped
from tarred_datasets.formats.tokens import names
from tarred_datasets.formats.tokens.arrays import HEAD
from tarred_datasets.formats.tokens.values import SeveralValues
from tarred_datasets.formats.torch_files import pickled_tensor_names
from tarred_datasets.storage.member import Member

# In the order of the codes that `array.array` pickles.
_MACHINE_TYPES = ["u1", "i1", *(f"{order}{kind}{size}" for size in "248" for kind in "ui" for order in "<>")]


def unpickle_tokens(member: Member, trust: bool) -> Any:
    """The file's value, or `SeveralValues` if `pickle.dump` wrote to it more than once."""
    data = member.read()
    if not data:
        raise DecodeError(f"{member} is empty, which no pickle is. Write it again.")
    if b"joblib.numpy_pickle" in data[:HEAD]:
        raise DecodeError(names.refusal(member, "a file of joblib"))
    with pickles.reporting(member, "pickle"):
        first, *others = pickles.values(data, trust, pickled_tensor_names(data) | _NAMES)
    return SeveralValues([first, *others]) if others else first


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
    ("copy_reg", "_reconstructor"): Name(_instance),
    # These are only ever arguments.
    ("numpy", "memmap"): Name(None),
    ("__builtin__", "object"): Name(None),
}
