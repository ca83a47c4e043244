"""Files that people take for checkpoints, and what to tell them."""

import re

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, Error, UnknownFormatError

_UNPACK = "Unpack it, and convert the checkpoint inside."
_READS = "weightcast reads PyTorch, safetensors and zTensor checkpoints."

# A pattern for the start of the file, the cause and the remedy. The first match wins.
_LOOKALIKES: list[tuple[bytes, type[Error], str, str]] = [
    (rb"\Z", DamagedError, "the file is empty", "The download or save never began. Fetch or save it again."),
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        UnknownFormatError,
        "this is a Git LFS pointer, not the checkpoint that it stands for",
        "Run `git lfs pull` in its repository, or download the file itself.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--|script|meta|title)",
        UnknownFormatError,
        "this is a web page (HTML or XML), not a checkpoint",
        "The download probably met a login or error page. Use the file's direct link, and download it again.",
    ),
    (
        rb"(\./)?(\./@PaxHeader|sys_info|pickle|tensors|storages)\0.{200,260}ustar|\./\./@PaxHeader\0.*ustar",
        UnknownFormatError,
        "this is a tar archive, probably the old tar format of torch 0.1, which weightcast doesn't read",
        "If you trust it, load it with torch.load(weights_only=False) and save it again. Unpack any other tar.",
    ),
    (rb".{257}ustar", UnknownFormatError, "this is a tar archive, not a checkpoint", _UNPACK),
    (
        rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d|7z\xbc\xaf|Rar!",
        UnknownFormatError,
        "this is a compressed archive, not a checkpoint",
        _UNPACK,
    ),
    (
        rb'.*"(weight_map|total_size)"',
        UnknownFormatError,
        "this looks like a shard index, but has text before its JSON or is itself named as a shard",
        "An index is plain JSON, with no comments, and names only weights files.",
    ),
    (rb"GGUF", UnknownFormatError, "this is a GGUF file", _READS),
    (rb"\x89HDF", UnknownFormatError, "this is an HDF5 file", _READS),
    (rb"\x93NUMPY", UnknownFormatError, "this is a numpy .npy file", "Load it with numpy, and use weightcast.create."),
    (
        rb"\x80[\x02-\x05]",
        UnknownFormatError,
        "this is a plain pickle, which torch.save did not write, or one cut short within its first bytes",
        "If you trust it, load it with pickle and save it with torch.save.",
    ),
    (
        rb"\0{64}",
        DamagedError,
        "the file begins with nothing but zeros",
        "Its space was probably reserved by a download that never finished. Fetch it again.",
    ),
]


def explain(head: bytes) -> Error:
    for pattern, kind, cause, remedy in _LOOKALIKES:
        if re.match(pattern, head, re.DOTALL):
            return kind(cause, remedy)
    if re.match(rb".{4}(?![\s!-~]{4}).{4}\s*\{", head, re.DOTALL):
        # This is safetensors, whose Reader takes only a header of a length that it would go on to read.
        return limits.INDEX_BYTES.exceeded(int.from_bytes(head[:8], "little"))
    if len(head) < 16:
        return DamagedError(f"the file is truncated, or no checkpoint: it has only {len(head)} bytes")
    return UnknownFormatError(f"the format is unknown: the file begins with {head[:8].hex(' ')}", _READS)
