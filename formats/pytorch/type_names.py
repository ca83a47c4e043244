"""torch's names for dtypes and for typed storages."""

from weightcast.formats.dtypes.dtype import DType

UNTYPED_STORAGE = "torch.storage.UntypedStorage"

# The dtypes that have a storage class of their own. All others are saved on an untyped storage.
STORAGE_CLASSES = {
    DType.F64: "DoubleStorage",
    DType.F32: "FloatStorage",
    DType.F16: "HalfStorage",
    DType.BF16: "BFloat16Storage",
    DType.I64: "LongStorage",
    DType.I32: "IntStorage",
    DType.I16: "ShortStorage",
    DType.I8: "CharStorage",
    DType.U8: "ByteStorage",
    DType.BOOL: "BoolStorage",
    DType.C64: "ComplexFloatStorage",
    DType.C128: "ComplexDoubleStorage",
}

# The integer type of each quantized storage, and how many codes one element holds.
QUANTIZED_CLASSES = {
    "QInt8Storage": (DType.I8, 1),
    "QUInt8Storage": (DType.U8, 1),
    "QInt32Storage": (DType.I32, 1),
    "QUInt4x2Storage": (DType.U8, 2),
    "QUInt2x4Storage": (DType.U8, 4),
}

DTYPE_NAMES = {dtype: f"torch.{dtype.numpy_name}" for dtype in DType if dtype.bits >= 8} | {
    DType.F4: "torch.float4_e2m1fn_x2"
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

# These have no arithmetic in torch and no counterpart elsewhere, so their bits travel as unsigned integers.
RAW_BITS = {
    "torch.bits16": DType.U16,
    **{f"torch.bits{kind}": DType.U8 for kind in ("8", "1x8", "2x4", "4x2")},
    **{f"torch.{kind}{bits}": DType.U8 for kind in ("int", "uint") for bits in range(1, 8)},
}
