"""MLX's schemes against `mx.dequantize` and `mlx_lm.convert`, and mlx-lm's adapters against its own logits."""

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

import weightcast
from support.adapters import arrays_in
from support.catalogue import loaded, tiny_folder
from support.imatrix_files import figures_for, save_imatrix

TOKENS = [(7 * number * number + 3 * number) % 250 for number in range(5, 21)]
AFFINE = [(f"{bits}bit", size) for bits in (3, 4, 5, 6, 8) for size in (32, 64, 128)]


def converted(source, destination, **options):
    weightcast.convert(source, destination, threads=1, fsync=False, **options)
    return destination


def dequantized(mlx_lm, folder, **options):
    mlx_lm("dequantize", folder, f"{folder}.safetensors", **options)
    return arrays_in(folder.with_suffix(".safetensors"))


def logits(mlx_lm, folder, **options):
    mlx_lm("logits", folder, TOKENS, f"{folder}.npy", **options)
    return np.load(f"{folder}.npy")


def distance(found, wanted):
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("scheme", "size", "dtype"),
    [
        *((*each, "bf16") for each in (*AFFINE, ("mxfp4", 32))),
        *((scheme, 32, dtype) for scheme in ("4bit", "6bit", "mxfp4") for dtype in ("f16", "f32")),
    ],
)
def test_mlx_reads_what_we_read_and_it_is_no_worse_than_its_own(tmp_path, mlx_lm, scheme, size, dtype):
    dense = converted(tiny_folder("qwen3-moe"), tmp_path / "dense", runtime="mlx", dtype=dtype)
    ours = converted(dense, tmp_path / "ours", runtime="mlx", quantize=scheme, group_size=size)
    read_by_us = arrays_in(converted(ours, tmp_path / "back", runtime="mlx", dequantize=True))
    for name, array in dequantized(mlx_lm, ours).items():
        np.testing.assert_array_equal(read_by_us[name].astype(np.float32), array.astype(np.float32), err_msg=name)

    how = {"q_mode": "mxfp4"} if scheme == "mxfp4" else {"q_bits": int(scheme[0])}
    mlx_lm("convert", dense, theirs := tmp_path / "theirs", quantize=True, q_group_size=size, **how)
    layouts = (
        {name: (each.dtype, each.shape) for name, each in arrays_in(folder).items()} for folder in (ours, theirs)
    )
    assert next(layouts) == next(layouts)
    found = [dequantized(mlx_lm, folder, exactly=True) for folder in (ours, theirs)]
    for name, array in arrays_in(dense).items():
        # With four bits the lead is a few parts in a thousand, which chance outweighs in a tensor this small.
        assert distance(found[0][name], array) <= distance(found[1][name], array) * (
            1.01 if scheme == "4bit" else 1.00001
        ), name


@pytest.mark.parametrize("scheme", ["8bit", "mxfp4"])
@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3.5-moe", "gpt-oss", "nemotron-h", "granite4-h", "gpt2"])
def test_a_quantized_family_runs_as_its_dequantized_weights_do(tmp_path, mlx_lm, name, scheme):
    options = {"runtime": "mlx", "dtype": "f32", "keep": "*.0.self_attn.o_proj.*" if name == "gpt-oss" else ()}
    ours = converted(tiny_folder(name), tmp_path / "ours", quantize=scheme, **options)
    back = converted(ours, tmp_path / "back", runtime="mlx", dequantize=True, dtype="f32")
    assert distance(logits(mlx_lm, ours), logits(mlx_lm, back)) < 1e-3


@pytest.mark.parametrize("scheme", [None, "8bit", "mxfp4"])
def test_the_experts_of_gpt_oss_keep_their_codes(tmp_path, mlx_lm, scheme):
    published = converted(tiny_folder("gpt-oss"), tmp_path / "published", quantize="mxfp4a16")
    ours = converted(published, tmp_path / "ours", runtime="mlx", quantize=scheme)
    assert weightcast.diff(published, ours, runtime="mlx", quantize=scheme).equal
    dense = converted(published, tmp_path / "dense", runtime="mlx", dequantize=True)
    found, wanted = dequantized(mlx_lm, ours), arrays_in(dense)
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        assert distance(found[name], array) <= (0.15 if scheme and "experts" not in name else 0), name
    assert arrays_in(ours)["model.layers.1.mlp.experts.up_proj.scales"].dtype == np.uint8
    assert ("lm_head.scales" in arrays_in(ours)) == bool(scheme)


@pytest.mark.parametrize("scheme", ["4bit", "8bit"])
def test_smollm2_answers(tmp_path, mlx_lm, scheme):
    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    folder = converted(source, tmp_path / "mlx", runtime="mlx", quantize=scheme)
    messages = [{"role": "system", "content": "Answer."}, {"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in mlx_lm("answer", folder, messages)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "lora") for name in ("llama3", "mixtral", "qwen3.5-moe", "qwen3-vl-moe", "deepseek-v3", "gpt-oss")),
        *((name, "lora") for name in ("llama4", "granite4-h", "gemma3-text")),
        *((name, "dora") for name in ("gpt2", "falcon-h1", "gemma2", "phi4")),
        *((name, "full") for name in ("qwen3.5-moe", "deepseek-v3", "lfm2")),
    ],
)
def test_a_merge_computes_what_the_adapter_does_in_mlx_lm(tmp_path, mlx_lm, name, kind):
    base = converted(tiny_folder(name), tmp_path / "base", runtime="mlx", dtype="f32")
    mlx_lm("random_adapter", base, adapter := tmp_path / "adapter", kind, True)
    wanted = logits(mlx_lm, base, adapter=adapter)
    assert distance(logits(mlx_lm, base), wanted) > 0.01
    assert distance(logits(mlx_lm, converted(base, tmp_path / "mlx", runtime="mlx", adapter=adapter)), wanted) < 1e-4
    original = converted(tiny_folder(name), tmp_path / "original", dtype="f32")
    with torch.no_grad():
        merged = loaded(name, converted(original, tmp_path / "merged", adapter=adapter))
        assert distance(merged(input_ids=torch.tensor([TOKENS])).logits[0].numpy(), wanted) < 1e-3


@pytest.mark.parametrize(("kind", "scheme"), [("lora", "4bit"), ("dora", None), ("full", None)])
def test_a_real_run_is_merged_as_mlx_lm_fuses_it(tmp_path, mlx_lm, kind, scheme):
    base = converted(tiny_folder("llama3"), tmp_path / "base", runtime="mlx", dtype="f32", quantize=scheme)
    (data := tmp_path / "data").mkdir()
    for split in ("train", "valid"):
        (data / f"{split}.jsonl").write_text('{"text": "A short text."}\n')
    common = "--model", base, "--adapter-path", (run := tmp_path / "run")
    steps = "--iters 2 --save-every 1 --batch-size 1 --num-layers 1 --learning-rate 1e-3"
    mlx_lm("command", "lora", *common, "--train", "--data", data, "--fine-tune-type", kind, *steps.split())
    mlx_lm("command", "fuse", *common, "--save-path", tmp_path / "fused", "--dequantize")
    for adapter in (run, run / "0000002_adapters.safetensors"):
        merged = converted(
            base, tmp_path / f"{adapter.stem}-merged", runtime="mlx", adapter=adapter, dequantize=bool(scheme)
        )
        ours, theirs = arrays_in(merged), arrays_in(tmp_path / "fused")
        assert ours.keys() == theirs.keys()
        assert max(distance(ours[name], theirs[name]) for name in theirs) < 1e-6


@pytest.mark.parametrize("scheme", ["3bit", "4bit", "5bit", "8bit", "mxfp4"])
def test_mlx_reads_searched_scales_as_we_do(tmp_path, mlx_lm, scheme):
    imatrix = save_imatrix(tmp_path / "imatrix.gguf", figures_for(source := tiny_folder("qwen3-moe")))
    ours = converted(source, tmp_path / "ours", runtime="mlx", quantize=scheme, imatrix=imatrix)
    read_by_us = arrays_in(converted(ours, tmp_path / "back", runtime="mlx", dequantize=True))
    for name, array in dequantized(mlx_lm, ours).items():
        np.testing.assert_array_equal(read_by_us[name].astype(np.float32), array.astype(np.float32), err_msg=name)
