"""What a user says about token files, where they do not say it themselves."""

from typing import Any, NamedTuple

import numpy as np

from tarred_datasets import arguments

FIELDS = ("input_ids", "tokens")
"""Where tokens are looked for if `field` is not given."""


class TokenOptions(NamedTuple):
    """All of it is JSON, for the keys of cached tables. `dtype` is NumPy's code, such as "<u2"."""

    field: str | None = None
    dtype: str | None = None
    eos_id: int | None = None
    trust_pickle: bool = False

    @classmethod
    def checked(cls, field: Any, dtype: Any, eos_id: Any, trust_pickle: bool) -> "TokenOptions":
        if not isinstance(field, str | None):
            raise ValueError(f"field must be the key of the token IDs in a dict, got {field!r}")
        eos_id = None if eos_id is None else arguments.whole("eos_id", eos_id, 0)
        return cls(field, None if dtype is None else _integer_type(dtype), eos_id, bool(trust_pickle))


def _integer_type(dtype: Any) -> str:
    """torch's types have NumPy's names."""
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if str(dtype).startswith("torch.") else dtype)
    except (TypeError, ValueError):
        found = np.dtype(object)
    if found.kind not in "iu":
        raise ValueError(f'dtype must be a type of integers, such as "uint16", got {dtype!r}')
    return found.str
