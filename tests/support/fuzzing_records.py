"""The fuzzing target for the records that --resume keeps. Any JSON is given the digest that a record needs."""

import contextlib
import json

from support import GOLDEN
from weightcast.execution import shard_record


class MemoryRecord:
    def __init__(self, data):
        self.data = data
        with contextlib.suppress(ValueError, RecursionError):
            self.data = shard_record.sealed(json.loads(data))

    def parse(self):
        if record := shard_record.parse(self.data):
            record.result()
            assert shard_record.parse(shard_record.render(record)) is not None
        return record


def seeds():
    shard = json.loads((GOLDEN / "frozen/shard-record-1.json").read_text())["shard"]
    update = {"is_nonzero": True, "squares": "nan", "bf16_errors": "1e-9", "f16_errors": "0.0"}
    findings = {"Updates": {"w": {"by_adapter": {"0": update}}}, "Disagreement": {"w": {"topics": ["a"]}}}
    return [json.dumps(each).encode() for each in (shard, shard | {"findings": findings})]


TARGETS = {"shard-record": (seeds, MemoryRecord)}
