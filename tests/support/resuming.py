"""Runs that are stopped and resumed, and the undisturbed ones that they must equal."""

import contextlib

import pytest

import weightcast
from support import normal
from support.clusters import comparable

# With more threads, several shards are written at once, and which of them a stop finds finished is a matter of chance.
IN_TURN = {"threads": 2}
# With these options, each of the six tensors has a shard of its own.
ARRAYS = {f"w{n}": normal(1000, seed=n) for n in range(6)}
SHARDED = {"dtype": "bf16", "max_shard_size": 2000} | IN_TURN


def interrupt(source, destination, share=0.6, **options):
    """Press Ctrl-C once this share of the work is done, and return the interruption."""

    def progress(done, total):
        if done >= share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stopped:
        weightcast.convert(source, destination, resume=True, fsync=False, progress=progress, **IN_TURN | options)
    return stopped.value


def resume(source, destination, **options):
    return weightcast.convert(source, destination, resume=True, fsync=False, **options)


def reused(report):
    return [name for remark in report.remarks if remark.code == "resumed" for name in remark.fields["files"]]


def apart_from_resuming(report):
    own = [remark.text for remark in report.remarks if remark.code in ("resumed", "not-resumed")]
    document = comparable(report)
    document["notes"] = [text for text in document["notes"] if text not in own]
    document["remarks"] = [remark for remark in document["remarks"] if remark["text"] not in own]
    return document


@contextlib.contextmanager
def files_written():
    """Gives a list of the weights files that this process goes on to write."""
    from weightcast.execution import run, shard_task

    names, write_file = [], run.write_file

    def noting(plan, name, *arguments):
        if not name.endswith(".json"):
            names.append(name)
        return write_file(plan, name, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        for module in (run, shard_task):
            patch.setattr(module, "write_file", noting)
        yield names
