"""Integer arithmetic that stays exact where a detour through floats would round."""

from typing import TYPE_CHECKING, Any, TypeAlias, overload

if TYPE_CHECKING:  # The command line imports this module, and starts without NumPy.
    import numpy as np
    from numpy.typing import NDArray

_Ints: TypeAlias = "NDArray[np.integer[Any]]"


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: _Ints, divisor: "int | _Ints") -> _Ints: ...
@overload
def ceil_div(dividend: int, divisor: _Ints) -> _Ints: ...
def ceil_div(dividend: Any, divisor: Any) -> Any:
    """Divide and round up, for ints or arrays of signed ints: `ceil_div(7, 2)` is 4."""
    return -(-dividend // divisor)


def equal_cut(total: int, number: int, parts: int) -> int:
    """Where a part starts. The first parts take what is left over, so 11 in 3 is cut at 0, 4, 8 and 11."""
    each, extra = divmod(total, parts)
    return number * each + min(number, extra)


def equal_part(total: int, number: int, parts: int) -> int:
    """The size of a part between those cuts: 11 in 3 gives 4, 4 and 3. Dealing in turn gives the same sizes."""
    return ceil_div(total - number, parts)
