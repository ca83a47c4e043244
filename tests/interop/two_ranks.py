"""One of two ranks that train a small Llama with FSDP2, and save it in each way: `two_ranks.py FOLDER RANK`."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

TOKENS = torch.arange(24).view(2, 12)


def train(rank):
    # The odd sizes give the two ranks unequal shares.
    sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 45, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True))
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(2):
        tokens = TOKENS + 10 * rank + step
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer, mesh


def main(folder, rank):
    model, optimizer, mesh = train(rank)
    state = model.state_dict()
    gathered = {name: tensor.full_tensor() for name, tensor in state.items()}
    for name in ("verl", "columns"):
        (folder / name).mkdir(exist_ok=True)
    torch.save(state, folder / f"verl/model_world_size_2_rank_{rank}.pt")
    torch.save(optimizer.state_dict(), folder / f"verl/optim_world_size_2_rank_{rank}.pt")
    by_columns = {name: distribute_tensor(tensor, mesh, [Shard(-1)]) for name, tensor in gathered.items()}
    torch.save({"model": by_columns, "step": 2}, folder / f"columns/{rank}.pth")
    # safetensors refuses tied tensors.
    state["lm_head.weight"] = state["lm_head.weight"].clone()
    wrapped = {"model": state, "epoch": 1}
    dcp.save(wrapped, checkpoint_id=folder / "accelerate/pytorch_model_fsdp_0")
    dcp.save({"optimizer": optimizer.state_dict()["state"]}, checkpoint_id=folder / "accelerate/optimizer_0")
    dcp.save(wrapped, checkpoint_id=folder / "rank-metadata", use_collectives=False)
    payloads = dcp.FileSystemWriter(folder / "payloads", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(wrapped, storage_writer=payloads)
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "safetensors"), save_distributed=True))
    with torch.no_grad():
        logits = model(TOKENS).logits
    if rank == 0:
        torch.save({"state": gathered, "tokens": TOKENS, "logits": logits}, folder / "expected.pt")
        for name in ("verl/huggingface", "columns", "accelerate", "rank-metadata", "payloads", "safetensors"):
            model.config.save_pretrained(folder / name)
    dist.barrier()


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = dist.FileStore(str(folder / "rendezvous"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    main(folder, rank)
    dist.destroy_process_group()
