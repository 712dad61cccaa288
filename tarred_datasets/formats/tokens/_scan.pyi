def integers(data: bytes, steps: bytes, /) -> bytes:
    """The argument of each opcode of an integer, as native uint32. `steps` has the bytes to move on from each opcode.

    The last four bytes are not taken for opcodes.
    """
