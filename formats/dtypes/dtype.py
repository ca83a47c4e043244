"""The table of element types. Each format's own names for them are kept in that format's folder."""

from enum import StrEnum
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import quoted

if TYPE_CHECKING:
    import numpy as np

# The label of the dtype that each usual spelling stands for. The members below fill it.
_SPELLINGS: dict[str, str] = {}


class DType(StrEnum):
    """An element type, which prints as safetensors spells it. `DType("torch.bfloat16")` parses any usual spelling."""

    bits: int
    # This is 1 for types narrower than a byte, because their data is handled in whole bytes.
    itemsize: int
    numpy_name: str

    def __new__(cls, label: str, bits: int = 0, numpy_name: str = "", *aliases: str) -> Self:
        member = str.__new__(cls, label)
        member._value_ = label
        member.bits = bits
        member.itemsize = max(1, bits // 8)
        member.numpy_name = numpy_name
        _SPELLINGS.update(dict.fromkeys((label.lower(), numpy_name, *aliases), label))
        return member

    F64 = "F64", 64, "float64", "fp64", "double"
    F32 = "F32", 32, "float32", "fp32", "float", "single"
    F16 = "F16", 16, "float16", "fp16", "half"
    BF16 = "BF16", 16, "bfloat16"
    F8_E4M3 = "F8_E4M3", 8, "float8_e4m3fn", "f8_e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "e4m3", "e4m3fn"
    F8_E5M2 = "F8_E5M2", 8, "float8_e5m2", "fp8_e5m2", "e5m2"
    F8_E4M3FNUZ = "F8_E4M3FNUZ", 8, "float8_e4m3fnuz", "fp8_e4m3fnuz", "e4m3fnuz"
    F8_E5M2FNUZ = "F8_E5M2FNUZ", 8, "float8_e5m2fnuz", "fp8_e5m2fnuz", "e5m2fnuz"
    F8_E8M0 = "F8_E8M0", 8, "float8_e8m0fnu", "fp8_e8m0", "e8m0"
    F6_E3M2 = "F6_E3M2", 6, "float6_e3m2fn"
    F6_E2M3 = "F6_E2M3", 6, "float6_e2m3fn"
    F4 = "F4", 4, "float4_e2m1fn", "float4_e2m1fn_x2", "f4_e2m1", "fp4"
    I64 = "I64", 64, "int64", "long"
    I32 = "I32", 32, "int32"
    I16 = "I16", 16, "int16", "short"
    I8 = "I8", 8, "int8"
    U64 = "U64", 64, "uint64"
    U32 = "U32", 32, "uint32"
    U16 = "U16", 16, "uint16"
    U8 = "U8", 8, "uint8"
    BOOL = "BOOL", 8, "bool"
    C32 = "C32", 32, "complex32", "chalf"
    C64 = "C64", 64, "complex64", "cfloat"
    C128 = "C128", 128, "complex128", "cdouble"

    @classmethod
    def _missing_(cls, value: object) -> "DType":
        spelling = (value.__name__ if isinstance(value, type) else str(value)).strip().lower().replace("-", "_")
        library, _, name = spelling.rpartition(".")
        if library in ("", "torch", "numpy", "np", "ml_dtypes", "jnp") and name in _SPELLINGS:
            return cls(_SPELLINGS[name])
        raise OptionError(f"unknown dtype {quoted(spelling)}", _CASTABLE_REMEDY)

    @property
    def component_size(self) -> int:
        """The size in bytes of one real number. A complex value consists of two."""
        return self.itemsize // 2 if self in COMPLEX else self.itemsize

    @property
    def is_integer(self) -> bool:
        return self.numpy_name.startswith(("int", "uint"))

    def nbytes(self, count: int) -> int:
        return -(-count * self.bits // 8)

    def to_numpy(self) -> "np.dtype[Any]":
        return _numpy_dtype(self.numpy_name)


@cache
def _numpy_dtype(name: str) -> "np.dtype[Any]":
    import numpy as np

    # ml_dtypes is slow to import, so it is loaded only for the types that numpy lacks.
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    scalar_type: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar_type)


# The order must match `enum float_type` in native/kernels.h.
CASTABLE = (
    DType.F64,
    DType.F32,
    DType.F16,
    DType.BF16,
    DType.F8_E4M3,
    DType.F8_E5M2,
    DType.F8_E4M3FNUZ,
    DType.F8_E5M2FNUZ,
)
F32_BYTES = DType.F32.itemsize
COMPLEX = (DType.C32, DType.C64, DType.C128)

# The number by which the C kernels know each of these types.
TYPE_CODES = {dtype: code for code, dtype in enumerate(CASTABLE)}
# The types that a model computes in. Weights of any other type need scales, or are no weights.
WIDE_FLOATS = (DType.F64, DType.F32, DType.F16, DType.BF16)
_CASTABLE_REMEDY = f"The types that can be cast are {', '.join(CASTABLE).lower()}."


def castable(spelling: str) -> DType:
    dtype = DType(spelling)
    if dtype not in CASTABLE:
        raise OptionError(f"{dtype} values can't be cast to or from another type", _CASTABLE_REMEDY)
    return dtype


# The short codes, such as `f4`, by which numpy's files and pickles name its own types.
NUMPY_CODES = {
    **{f"{name[0].lower()}{DType(name).itemsize}": DType(name) for name in ("F64", "F32", "F16", "C64", "C128")},
    **{f"{kind.lower()}{bits // 8}": DType(f"{kind}{bits}") for kind in "IU" for bits in (8, 16, 32, 64)},
    "b1": DType.BOOL,
}
