"""The short codes, such as `f4`, by which numpy's files and pickles name its own types."""

from weightcast.formats.dtypes.dtype import DType

NUMPY_CODES = {
    **{f"{name[0].lower()}{DType(name).itemsize}": DType(name) for name in ("F64", "F32", "F16", "C64", "C128")},
    **{f"{kind.lower()}{bits // 8}": DType(f"{kind}{bits}") for kind in "IU" for bits in (8, 16, 32, 64)},
    "b1": DType.BOOL,
}
