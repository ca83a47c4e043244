"""Merging an adapter, and averaging."""

from pathlib import Path

from case import Case, Target, after_imports, ours
from inputs import input_path


def adapter(path: Path, use_dora: bool = False) -> None:
    """Rank 16 on every linear layer but the head, with both factors random."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False, use_dora=use_dora)
    get_peft_model(AutoModelForCausalLM.from_pretrained(input_path("llama")), config).save_pretrained(path)


INPUTS = {"llama-lora": adapter, "llama-dora": lambda path: adapter(path, use_dora=True)}


def peft_merge(source: str, adapter: str, destination: str) -> None:
    from peft import PeftModel
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()
    with after_imports():
        model = PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(source), adapter)
        model.merge_and_unload().save_pretrained(destination)


def torch_average(destination: str, *sources: str) -> None:
    from safetensors.torch import load_file, save_file

    with after_imports():
        states = [load_file(f"{source}/model.safetensors") for source in sources]
        means = {name: (sum(state[name].float() for state in states) / len(states)).bfloat16() for name in states[0]}
        save_file(means, destination)


def merge(title: str, adapter: str, speedup: float) -> Case:
    commands = {
        "weightcast": ours("llama", f"--adapter <{adapter}", "merged"),
        "peft": f"peer adapters.peft_merge <llama <{adapter} >merged",
    }
    return Case(title, commands, (Target("peft", speedup),), 128, runs=3)


CASES = {
    "lora": merge("Rank-16 LoRA into a 1 GB Llama", "llama-lora", 8),
    "dora": merge("Rank-16 DoRA into a 1 GB Llama", "llama-dora", 8),
    "average": Case(
        "Mean of three times a 1 GB Llama",
        {
            "weightcast": ours("llama", "--average <llama --average <llama"),
            "torch": "peer adapters.torch_average >out.safetensors <llama <llama <llama",
        },
        (Target("torch", 3),),
        128,
        runs=3,
    ),
}
