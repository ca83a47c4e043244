"""Ollama creates models from our GGUF files, and then chats and embeds with them."""

import json
import os
import signal
import subprocess
import urllib.request
from contextlib import suppress

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

import weightcast
from support import ROOT
from support.servers import free_ports, running, wait_until
from support.tiny_models import saved, tiny_model

PROGRAM = ROOT / ".venv-ollama/bin/ollama"
OPTIONS = {"temperature": 0, "num_thread": 1, "num_ctx": 256, "num_predict": 200}


class Ollama:
    def __init__(self, home):
        self.home, self.address = home, f"127.0.0.1:{free_ports(1)[0]}"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": self.address}
        self.environment |= {"OLLAMA_NO_CLOUD": "1"}

    def ask(self, path, options=OPTIONS, **request):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        data = json.dumps(request | {"options": options, "keep_alive": 0}).encode() if request else None
        with opener.open(f"http://{self.address}/api/{path}", data, timeout=300) as reply:
            return json.load(reply)

    def is_ready(self):
        with suppress(OSError):
            return self.ask("version")

    def create(self, name, source, quantize="q8_0"):
        weightcast.convert(source, self.home / f"{name}.gguf", quantize=quantize, strict=True)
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


def test_ollamas_own_engine_gives_ministral_the_rope_of_transformers(ollama, tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 2.0, "llama_4_scaling_beta": 0.5}
    model, prompt = tiny_model("ministral3", {"head_dim": 32, "rope_parameters": rope}), "qzjxkvwy" * 5
    source = saved(model, tmp_path / "source")
    ollama.create("tiny", source, quantize=None)
    # The format makes the one token valid text. The probabilities are those from before it is enforced.
    request = {"raw": True, "stream": False, "format": "json", "logprobs": True, "top_logprobs": 5}
    reply = ollama.ask("generate", OPTIONS | {"num_predict": 1}, model="tiny", prompt=prompt, **request)
    tokens = AutoTokenizer.from_pretrained(source)(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = model(tokens).logits[0, -1].log_softmax(-1).topk(5).values
    np.testing.assert_allclose([each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]], expected, atol=0.01)
