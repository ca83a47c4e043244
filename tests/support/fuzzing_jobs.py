"""Fuzzing of jobs files, up to the list of conversions. No path counts as remote, and no folder is searched."""

import re
import tempfile
from pathlib import Path
from unittest import mock

from weightcast.batches import jobs


class JobsFile:
    def __init__(self, data):
        self.data = data

    def parse(self):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch("weightcast.places._SCHEME", re.compile("(?!)")),
            mock.patch("glob.glob", return_value=["run/step-10", "run/step-9"]),
        ):
            (path := Path(folder, "jobs.toml")).write_bytes(self.data)
            return jobs.read_jobs(str(path))


def seeds():
    return [
        b'[defaults]\ndtype = "bf16"\nno-fsync = true\n[[job]]\nsource = "runs/*.pt"\ndestination = "o/{stem}.zt"\n'
        b'keep = ["*.bias"]\ncast = { "embed.*" = "f16" }\n',
        b'[[job]]\nsource = "m"\ndestination = "{name}-{quantize}"\nquantize = ["fp8", "q4_k_m"]\n',
        b'[[job]]\nsource = "m"\n[[job.output]]\ndestination = ["a.gguf", "b.gguf"]\nfit = ["4GB", 9000]\n'
        b'[[job.output]]\ndestination = "{dtype}/"\ndtype = ["f16", "bf16"]\nadapter = ["a"]\n',
        b'[[job]]\nsource = "run/step-*"\ndestination = "d/{name}.zt"\nchain = true\ndelta_from = "b"\nbase = "e/*"\n',
    ]


TARGETS = {"jobs": (seeds, JobsFile)}
