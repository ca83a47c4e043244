"""Training checkpoints of 8 ranks, beside the same tensors in one `.pt`. The model is a Llama of 1.5 GB in F32."""

from pathlib import Path

from case import Case, Target, ours
from inputs import input_path

RANKS = 8
VOCABULARY, HIDDEN, INNER, KEYS, LAYERS = 49_152, 960, 2560, 320, 34
LAYER_SHAPES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
}


def one_file(path: Path) -> None:
    import torch

    layers = {f"layers.{number}.{name}": shape for number in range(LAYERS) for name, shape in LAYER_SHAPES.items()}
    shapes = {"embed_tokens": (VOCABULARY, HIDDEN), **layers, "norm": (HIDDEN,)}
    torch.save({f"model.{name}.weight": torch.randn(shape) * 0.02 for name, shape in shapes.items()}, path)


def zero_3(path: Path, source: str = "gathered.pt") -> None:
    """DeepSpeed's layout, written without DeepSpeed. Adam's two moments make the files three times as large."""
    import torch

    state = torch.load(input_path(source), mmap=True)
    (tag := path / "global_step1").mkdir(parents=True)
    (path / "latest").write_text(tag.name)
    config = {"ds_config": {"zero_optimization": {"stage": 3}}, "ds_version": "0.20.3"}
    model = {
        "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in state},
        "buffer_names": [],
        "param_shapes": [{name: tensor.shape for name, tensor in state.items()}],
        "frozen_param_shapes": {},
        "shared_params": {},
    }
    for rank in range(RANKS):
        flat = torch.cat([tensor.view(RANKS, -1)[rank] for tensor in state.values()])
        adam = {"step": torch.tensor(1.0), "exp_avg": torch.zeros_like(flat), "exp_avg_sq": torch.zeros_like(flat)}
        optimizer = {"partition_count": RANKS, "optimizer_state_dict": {"state": {0: adam}}, "fp32_flat_groups": [flat]}
        prefix = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save({"optimizer_state_dict": optimizer, **config}, tag / f"bf16_{prefix}_optim_states.pt")
        torch.save(model | config, tag / f"{prefix}_model_states.pt")


def fsdp(path: Path, source: str = "gathered.pt") -> None:
    """torch's own DTensors. One process plays each rank in turn, in a process group that does not communicate."""
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    state = torch.load(input_path(source), mmap=True)
    path.mkdir()
    for rank in range(RANKS):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
        mesh = init_device_mesh("cpu", (RANKS,))
        own = {
            name: DTensor.from_local(tensor.chunk(RANKS)[rank].clone(), mesh, [Shard(0)])
            for name, tensor in state.items()
        }
        torch.save(own, path / f"model_world_size_{RANKS}_rank_{rank}.pt")
        dist.destroy_process_group()


def beside_one_file(title: str, source: str) -> Case:
    commands = {"weightcast": ours(source, "--dtype bf16"), "one .pt": ours("gathered.pt", "--dtype bf16")}
    return Case(title, commands, (Target("one .pt", 0.5),), 96)


INPUTS = {"gathered.pt": one_file, "zero-3": zero_3, "fsdp": fsdp}
CASES = {
    "zero-3": beside_one_file("1.5 GB in ZeRO-3 on 8 ranks, to BF16", "zero-3"),
    "fsdp": beside_one_file("1.5 GB in FSDP2 on 8 ranks, to BF16", "fsdp"),
}
