"""Casts between float types. Each value is rounded once, to nearest even, and a policy says how to treat overflow."""

import os
from typing import Literal, Protocol, Self

from weightcast.formats import native
from weightcast.formats.common.errors import CastOverflowError, OptionError
from weightcast.formats.common.wording import counted, quoted
from weightcast.formats.dtypes.dtype import TYPE_CODES, DType, castable

OverflowPolicy = Literal["error", "saturate", "ieee"]
OVERFLOW_POLICIES: tuple[OverflowPolicy, ...] = ("error", "saturate", "ieee")

_C_KERNELS = native.kernels.cast_kernels() if native.BUILT else ()


class Converter(Protocol):
    """The interface of any object that is passed to `write_tensor` as its converter."""

    def convert(self, data: bytes, source: DType, target: DType, /) -> bytes: ...


class DTypeConverter:
    """Casts little-endian values between float types. It never changes, so threads may share one.

    `on_overflow` says what happens to a value that the target type can't hold: "error" raises CastOverflowError,
    "saturate" gives the largest finite value, and "ieee" gives infinity, or NaN if the type has no infinity.
    `kernel` is one of `kernels()`. It defaults to $WEIGHTCAST_KERNEL, or else to the fastest.

    A cast rounds once, to nearest even, and keeps subnormals. Any NaN becomes the target's plain quiet NaN, with its
    sign. An infinity stays one where the target has it, and otherwise counts as overflow.
    """

    def __init__(self, on_overflow: OverflowPolicy = "error", *, kernel: str | None = None) -> None:
        if on_overflow not in OVERFLOW_POLICIES:
            raise OptionError(
                f"unknown overflow policy {quoted(on_overflow)}", f"Choose from {', '.join(OVERFLOW_POLICIES)}."
            )
        available = self.kernels()
        kernel = kernel or os.environ.get(native.KERNEL_VARIABLE) or available[0]
        if kernel not in available:
            raise OptionError(
                f"there is no kernel {quoted(kernel)} on this machine",
                f"Unset {native.KERNEL_VARIABLE}, or choose from {', '.join(available)}.",
            )
        self.on_overflow = on_overflow
        self.kernel = kernel

    @classmethod
    def default(cls) -> Self:
        """A converter that uses the fastest kernel and refuses overflow."""
        return cls()

    @staticmethod
    def kernels() -> tuple[str, ...]:
        """The kernels that can run here, fastest first. All give the same bytes."""
        return (*_C_KERNELS, native.PORTABLE)

    def convert(self, data: bytes | bytearray | memoryview, source: str, target: str) -> bytes:
        """Cast the values in `data` from the dtype `source` to the dtype `target`, and return their bytes."""
        values = _flat_bytes(data)
        source, target = DType(source), DType(target)
        count, spare = divmod(len(values), source.itemsize)
        if spare:
            raise OptionError(
                f"{counted(len(values), 'byte')} are not a whole number of {source} values",
                f"Pass a multiple of {source.itemsize} bytes.",
            )
        if source is target:
            return bytes(values)
        out = bytearray(count * target.itemsize)
        saturate = self.on_overflow == "saturate"
        overflowed, _ = cast_into(memoryview(out), values, castable(source), castable(target), self.kernel, saturate)
        if overflowed and self.on_overflow == "error":
            raise overflow_error(overflowed, target)
        return bytes(out)


def cast_into(
    out: memoryview, data: memoryview, source: DType, target: DType, kernel: str, saturate: bool = False
) -> tuple[int, int]:
    """Return how many values overflowed and how many were flushed to zero. Overflow raises nothing here."""
    if kernel == native.PORTABLE:
        from weightcast.formats.dtypes import portable

        return portable.cast(out, data, source, target, saturate)
    return native.kernels.cast(_C_KERNELS.index(kernel), out, data, TYPE_CODES[source], TYPE_CODES[target], saturate)


def native_codes(kernel: str, source: DType, target: DType) -> tuple[int, int, int]:
    """The numbers by which the C module knows one of its kernels and two types."""
    return _C_KERNELS.index(kernel), TYPE_CODES[source], TYPE_CODES[target]


def overflow_error(count: int, target: DType) -> CastOverflowError:
    return CastOverflowError(
        f"{counted(count, 'value')} would overflow {target}",
        'Choose a wider type, or a DTypeConverter with on_overflow="saturate" or "ieee".',
    )


def _flat_bytes(data: bytes | bytearray | memoryview) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
