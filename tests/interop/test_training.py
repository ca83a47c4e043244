"""A real FSDP2 run of two processes, whose checkpoints must become folders that transformers loads."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from support import listing
from support.remedies import folder_in, refusal, succeed


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    # The ranks find each other through a file, and gloo listens only on the loopback interface.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    script = Path(__file__).with_name("two_ranks.py")
    ranks = [subprocess.Popen([sys.executable, script, folder, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


def assert_loads_as_trained(release, run):
    expected = torch.load(run / "expected.pt")
    model, loading = AutoModelForCausalLM.from_pretrained(release, output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(model.state_dict(), expected["state"], rtol=0, atol=0)
    torch.testing.assert_close(model(expected["tokens"]).logits, expected["logits"])


@pytest.mark.parametrize("layout", ["verl", "columns", "accelerate", "rank-metadata", "payloads", "safetensors"])
def test_transformers_loads_the_trained_weights(tmp_path, run, layout):
    succeed("convert", run / layout, tmp_path / "release")
    assert listing(tmp_path / "release") == ["config.json", "model.safetensors"]
    assert_loads_as_trained(tmp_path / "release", run)


def test_the_refusal_of_one_rank_leads_to_the_trained_model(tmp_path, run):
    message = refusal("convert", run / "verl/model_world_size_2_rank_0.pt", tmp_path / "model.safetensors")
    succeed("convert", folder_in(message), tmp_path / "release")
    assert_loads_as_trained(tmp_path / "release", run)
