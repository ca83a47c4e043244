"""The fuzzing targets for a model's config, the size of --fit, control groups, a batch's state and the Hub's lists."""

import json
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import weightcast
from support import GOLDEN
from support.fuzzing_side_files import Text
from weightcast.batches.chains import steps_on
from weightcast.batches.ownership import foreign_files
from weightcast.batches.records import State, is_intact, skipped
from weightcast.common.options import from_keywords
from weightcast.engine import machine
from weightcast.models.config import parse_config
from weightcast.places.base import InMemory
from weightcast.places.hub import repositories
from weightcast.transforms.sizing import FitOption

# Each folder, with a destination and options for which its config is read closely.
CONVERSIONS = [
    ("mlx/affine", "out/", {"dequantize": True}),
    ("mlx/nvfp4", "out/", {"dequantize": True}),
    ("mlx/experts", "out/", {"runtime": "transformers"}),
    ("bases/mixtral", "out/", {"runtime": "mlx"}),
    ("sentence-transformers", "out.gguf", {}),
    ("wan/diffusers", "out.safetensors", {"dtype": "bf16"}),
]


class ModelConfig(Text):
    """The first byte chooses a conversion, which is planned with the rest as its config."""

    def parse(self):
        name, destination, options = CONVERSIONS[sum(self.data[:1]) % len(CONVERSIONS)]
        # A file that is no JSON object stops at once, so it need not be copied into a folder first.
        parse_config(self.data[1:])
        with tempfile.TemporaryDirectory() as scratch:
            source = shutil.copytree(GOLDEN / "joint" / name, Path(scratch, "source"))
            (source / "config.json").write_bytes(self.data[1:])
            return weightcast.convert(source, f"{scratch}/{destination}", dry_run=True, **options)


def config_seeds():
    configs = (json.loads((GOLDEN / "joint" / name / "config.json").read_bytes()) for name, _, _ in CONVERSIONS)
    return [bytes([number]) + json.dumps(config).encode() for number, config in enumerate(configs)]


class FitSize(Text):
    def parse(self):
        budget = from_keywords(FitOption, {"fit": self.data.decode(errors="surrogateescape")}).fit
        return budget and budget.bytes_for(1000)


GROUP_FILES = {
    "cgroup": "3:cpu,cpuacct:/a\n4:memory:/a\n0::/a/b\n",
    "cpu.max": "1 1\n",
    "cpu.cfs_quota_us": "1\n",
    "cpu.cfs_period_us": "1\n",
    "memory.max": "max\n",
    "memory.high": "1024\n",
    "memory.limit_in_bytes": "4096\n",
}


class ControlGroups(Text):
    """Zero bytes separate the files, which every group has alike. The result is whether a quota was found."""

    def parse(self):
        files = dict(zip(GROUP_FILES, self.data.decode(errors="surrogateescape").split("\0"), strict=False))
        with mock.patch.multiple(
            machine,
            _text=lambda path: files.get(path.rpartition("/")[2], ""),
            _cpu_quota=machine._cpu_quota.__wrapped__,
            _memory=machine._memory.__wrapped__,
        ):
            assert machine.usable_cores() >= machine.usable_workers(1) >= 1
            return machine._cpu_quota() <= 1


STATES = ["batch-chain/state.jsonl", "batch-state-1-other-inputs.jsonl", "batch-state-1-warning-codes.jsonl"]


class BatchState(Text):
    """Each record is used as a batch uses it, but no path in it is looked at."""

    def parse(self):
        with tempfile.NamedTemporaryFile(buffering=0) as file, ExitStack() as resources:
            file.write(self.data)
            state = State(file.name, resources, read_only=True)
        steps_on(state)
        for step in state.steps().values():
            assert step["chain"] is not None
            state.absolute(step["source"])
        for record in state._records.values():
            versions = dict.fromkeys(record["output"], "another")
            foreign_files(InMemory("output", b""), versions, record["output"])
            is_intact(record, versions)
            skipped("source", "output", record)
            list(map(state.absolute, record.get("other_inputs", {})))
        return state._records


class HubAnswers(Text):
    """A zero byte separates the links from the body, which is given in place of any request."""

    def parse(self):
        body, _, links = self.data.partition(b"\0")
        repository = repositories.Repository("hf://a/b", "model", "a/b", "main")
        answers = [(body, links.decode("latin-1")), (b"[]", "")]
        with mock.patch.object(repositories, "_get", side_effect=answers):
            if body.startswith(b"{"):
                return repositories.ask_commit(repository)
            sizes, _ = repositories.list_files(repository, "0" * 40)
        assert not any({"", ".", ".."} & set(name.split("/")) for name in sizes)
        return sizes


def hub_seeds():
    entries = [{"type": "directory"}, {"type": "file", "path": "a/b", "size": 1, "lfs": {"oid": "0" * 64}}]
    return [json.dumps({"sha": "0" * 40}).encode(), json.dumps(entries).encode() + b'\0<tree?cursor=1>; rel="next"']


TARGETS = {
    "model-config": (config_seeds, ModelConfig),
    "fit-size": (lambda: [b"4.5GB", b" 512 MiB", b"1048576", b"4.8 bpw"], FitSize),
    "control-groups": (lambda: ["\0".join(GROUP_FILES.values()).encode(), b"0::/\0" + b"1 1"], ControlGroups),
    "batch-state": (lambda: [(GOLDEN / "frozen" / name).read_bytes() for name in STATES], BatchState),
    "hub-answers": (hub_seeds, HubAnswers),
}
