import pytest
from huggingface_hub import snapshot_download

from support.mlx_lm_process import mlx_lm_process
from support.vllm_loader import vllm_loader


@pytest.fixture(scope="session")
def hub_folder():
    """A model's folder in the Hub cache, without the weights of other frameworks."""

    def download(name):
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"])

    return download


@pytest.fixture(scope="session")
def distilgpt2(tmp_path_factory, hub_folder):
    # `make test-lowest` runs some tests of this folder without torch.
    import torch
    from transformers import AutoModelForCausalLM

    path = tmp_path_factory.mktemp("distilgpt2") / "model.pt"
    torch.save(AutoModelForCausalLM.from_pretrained(hub_folder("distilbert/distilgpt2")).state_dict(), path)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def vllm_faults():
    with vllm_loader() as faults:
        yield faults


@pytest.fixture(scope="session")
def mlx_lm():
    with mlx_lm_process() as ask:
        yield ask
