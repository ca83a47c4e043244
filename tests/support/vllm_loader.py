"""Asks vLLM's own loader, in a child process, what is wrong with model folders. vllm_child.py says what it checks."""

import contextlib
import json
import os
import subprocess
import tempfile

from support import ROOT


@contextlib.contextmanager
def vllm_loader():
    """Gives the function `faults`. vLLM takes long to import, so tests share one, as the fixture `vllm_faults`."""

    def faults(*folders, like=None):
        """A list of faults for each folder. vLLM must hold about the same values as for the dense folder `like`."""
        print(json.dumps([list(map(str, folders)), like and str(like)]), file=child.stdin, flush=True)
        answer = child.stdout.readline()
        assert answer, "vLLM's process has ended."
        return dict(zip(folders, json.loads(answer), strict=True))

    command = [ROOT / ".venv-runtimes/bin/python", "-P", ROOT / "tests/support/vllm_child.py"]
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR", "OMP_NUM_THREADS": "1"}
        settings |= {"VLLM_CACHE_ROOT": scratch, "VLLM_CONFIG_ROOT": scratch, "TMPDIR": scratch}
        # It must reach nothing but its own files and the loopback interface.
        settings |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
        settings |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | settings, **pipes) as child:
            yield faults
