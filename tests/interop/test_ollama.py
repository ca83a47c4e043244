"""Ollama creates models from our GGUF files, and then chats and embeds with them."""

import json
import os
import signal
import subprocess
import urllib.request
from contextlib import suppress

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import weightcast
from support import ROOT
from support.servers import free_ports, running, wait_until

PROGRAM = ROOT / ".venv-ollama/bin/ollama"
OPTIONS = {"temperature": 0, "num_thread": 1, "num_ctx": 256, "num_predict": 200}


class Ollama:
    def __init__(self, home):
        self.home, self.address = home, f"127.0.0.1:{free_ports(1)[0]}"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": self.address}
        self.environment |= {"OLLAMA_NO_CLOUD": "1"}

    def ask(self, path, **request):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        data = json.dumps(request | {"options": OPTIONS, "keep_alive": 0}).encode() if request else None
        with opener.open(f"http://{self.address}/api/{path}", data, timeout=300) as reply:
            return json.load(reply)

    def is_ready(self):
        with suppress(OSError):
            return self.ask("version")

    def create(self, name, source):
        weightcast.convert(source, self.home / f"{name}.gguf", quantize="q8_0", strict=True)
        (self.home / "Modelfile").write_text(f"FROM ./{name}.gguf\n")
        done = subprocess.run([PROGRAM, "create", name], cwd=self.home, env=self.environment, capture_output=True)
        assert not done.returncode, done.stderr[-2000:]


@pytest.fixture
def ollama(tmp_path):
    client = Ollama(tmp_path)
    with running([PROGRAM, "serve"], tmp_path / "log", env=client.environment, start_new_session=True) as server:
        try:
            wait_until(client.is_ready)
            yield client
        finally:
            # Each loaded model has a process of its own, in the server's group.
            os.killpg(server.pid, signal.SIGKILL)


def test_ollama_chats_with_smollm2(ollama, hub_folder):
    ollama.create("chat", hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct"))
    question = {"role": "user", "content": "What is the capital of France?"}
    reply = ollama.ask("chat", model="chat", messages=[question], stream=False)
    assert "Paris" in reply["message"]["content"]
    assert reply["done_reason"] == "stop"


def test_ollama_embeds_with_minilm_as_sentence_transformers_does(ollama, hub_folder):
    source = hub_folder("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["A heron stands in the shallow water.", "Prices rose by 3% in March, the bank said."]
    ollama.create("embed", source)
    found = np.array(ollama.ask("embed", model="embed", input=texts)["embeddings"])
    assert (found * SentenceTransformer(source, device="cpu").encode(texts)).sum(axis=1).min() > 0.999
