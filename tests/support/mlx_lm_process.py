"""Asks mlx-lm, in a child process, to do the jobs of mlx_lm_child.py."""

import contextlib
import json
import os
import subprocess

from support import ROOT


@contextlib.contextmanager
def mlx_lm_process():
    """Gives the function `ask`. mlx-lm takes long to import, so tests share one, as the fixture `mlx_lm`."""

    def ask(job, *arguments, **options):
        print(json.dumps([job, arguments, options], default=str), file=child.stdin, flush=True)
        reply = json.loads(child.stdout.readline())
        assert "error" not in reply, reply["error"]
        return reply["result"]

    command = [ROOT / ".venv-runtimes/bin/python", "-P", ROOT / "tests/support/mlx_lm_child.py"]
    settings = {"HF_HUB_OFFLINE": "1", "MLX_DISABLE_COMPILE": "1", "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | settings, **pipes) as child:
        yield ask
