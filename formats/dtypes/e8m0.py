"""F8_E8M0, in which a byte stands for 2 to the power of that byte minus 127, and 255 stands for NaN."""

# A code is an F32's exponent field, except for 0, which needs a subnormal F32.
_F32_BYTES = tuple({0: 0x00400000, 255: 0x7FC00000}.get(code, code << 23).to_bytes(4, "little") for code in range(256))


def decode(codes: bytes | memoryview) -> bytes:
    """The same numbers as F32, exactly."""
    return b"".join(map(_F32_BYTES.__getitem__, codes))
