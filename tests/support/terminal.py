"""Runs the command on a real pseudo-terminal."""

import contextlib
import fcntl
import os
import pty
import struct
import subprocess
import termios

from support import command_line


def on_terminal(*arguments, columns=80, stderr=subprocess.STDOUT, cwd=None):
    """All that the terminal was sent."""
    parent, child = pty.openpty()
    fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    with subprocess.Popen(command_line(*arguments), stdout=child, stderr=stderr, cwd=cwd):
        os.close(child)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(parent, 4096):
                shown += data
    os.close(parent)
    return shown.decode()
