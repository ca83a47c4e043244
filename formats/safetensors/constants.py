"""What the safetensors Reader and Writer share."""

from weightcast.formats.dtypes.dtype import DType

LENGTH_BYTES = 8
METADATA_KEY = "__metadata__"
# torch's distributed checkpoints put this key into the metadata of each rank's files.
SHARDING_KEY = "DCP_SHARDING_INFO"
# The reference library writes tensors in this order of dtypes, which keeps each one aligned without padding.
_DTYPE_ORDER = (
    "U64 I64 F64 C64 F32 U32 I32 BF16 F16 U16 I16 "
    "F8_E5M2FNUZ F8_E4M3FNUZ F8_E8M0 F8_E4M3 F8_E5M2 I8 U8 F6_E3M2 F6_E2M3 F4 BOOL"
)
DTYPES = {name: DType(name) for name in _DTYPE_ORDER.split()}
