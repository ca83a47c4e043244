"""Where scratch files go if no folder is named, and what room they have there.

On many systems /tmp is held in memory, and what is written there counts toward a container's limit.
"""

import os
from contextlib import suppress

_FOLDER_ON_DISK = "/var/tmp"
_MOUNTS = "/proc/self/mountinfo"
_KINDS_IN_MEMORY = (b"tmpfs", b"ramfs")


def default_scratch_folder() -> str:
    """The temporary folder, unless that is in memory, is not named by TMPDIR, and another can take its place."""
    import tempfile

    folder = tempfile.gettempdir()
    if os.environ.get("TMPDIR") or not is_in_memory(folder):
        return folder
    return _FOLDER_ON_DISK if os.access(_FOLDER_ON_DISK, os.W_OK) and not is_in_memory(_FOLDER_ON_DISK) else folder


def is_in_memory(folder: str) -> bool:
    with suppress(OSError), open(_MOUNTS, "rb") as mounts:
        device = os.stat(folder).st_dev
        number = b"%d:%d" % (os.major(device), os.minor(device))
        # The third field is the device, and the kind of file system follows a hyphen.
        own = (line for line in mounts if line.split()[2:3] == [number])
        return any(line.partition(b" - ")[2].startswith(_KINDS_IN_MEMORY) for line in own)
    return False


def free_bytes(folder: str) -> int:
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize
