"""The fuzzing target for the texts and chats that `calibrate` reads."""

from weightcast.calibration.samples import read_sample
from weightcast.places.base import InMemory


class MemorySample:
    def __init__(self, data):
        self.data = data

    def parse(self):
        documents = read_sample(InMemory("sample", self.data), 64).documents
        assert all(each.text.encode() for each in documents)
        return documents


def seeds():
    return [
        b'{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "tools": []}\n{"text": "b"}',
        '[{"conversations": [{"from": "gpt", "value": "a"}]}]\r\n'.encode("utf-16"),
        b"Plain text",
    ]


TARGETS = {"samples": (seeds, MemorySample)}
