"""Builds vLLM's own model class for a folder on a CPU, and runs its weight loader. vllm_loader.py starts this program.

Only the choice of GPU kernels is replaced. So names, shapes and loaders are vLLM's own, but no logits are computed.
vLLM itself checks little of a quantized model, so these count as faults besides its errors:

- unfilled: some part of a parameter was never written.
- ignored: nothing that the model holds was made from a tensor of the files.
- cast: codes were copied into a parameter of another type, or dense values into one for codes.
- differs: codes times scales, as vLLM has arranged them, are far from what it holds for the dense model.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import re
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

# With every bit set, a float of any width is NaN.
UNFILLED = 0xFF
# These have defaults, and only calibration gives them other values.
OPTIONAL = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$|g_idx|input_global_scale")
DENSE_TYPES = (torch.bfloat16, torch.float16, torch.float32)
FP4 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
BLOCK = 128
ACTIVATIONS = "gelu_quick gelu_new gelu_fast gelu_and_mul gelu_tanh_and_mul silu_and_mul mul_and_silu fatrelu_and_mul"


def import_vllm():
    # PyPI's torchvision is built for CUDA. Its Python half imports once these two are declared.
    for operator in ("nms", "qnms"):
        torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    importlib.import_module("torchvision")
    # Qwen3.5 imports most of what the other models need.
    modules = "layers.fused_moe.unquantized_fused_moe_method layers.quantization.fp8 layers.quantization.mxfp4"
    for name in f"{modules} models.llama models.qwen3_5 model_loader.utils".split():
        importlib.import_module(f"vllm.model_executor.{name}")
    schemes = importlib.import_module("vllm.model_executor.layers.quantization.compressed_tensors")
    for module in pkgutil.walk_packages(schemes.__path__, f"{schemes.__name__}."):
        # Some are for other makers' GPUs.
        with contextlib.suppress(ImportError):
            importlib.import_module(module.name)


def replace_kernels():
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    kernel = MagicMock(__name__="Kernel")
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.model_executor.layers") and "oracle" not in name:
            for key in list(vars(module)):
                if re.fullmatch(r"(init|choose)_\w+_linear_kernel", key):
                    setattr(module, key, lambda *_, **__: kernel)
                if re.fullmatch(r"select_\w+_moe_backend", key):
                    setattr(module, key, lambda *_, **__: (kernel, kernel))
    for name in ACTIVATIONS.split():
        setattr(torch.ops._C, name, kernel)
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    # Sparse attention has the same weights with any backend, and the CPU has none for it.
    usual_backend = current_platform.get_attn_backend_cls

    def any_backend(selected, attn_selector_config, **rest):
        name = usual_backend(selected, attn_selector_config._replace(use_sparse=False), **rest)
        pkgutil.resolve_name(name).get_impl_cls().is_sparse = attn_selector_config.use_sparse
        return name

    current_platform.get_attn_backend_cls = any_backend
    torch.cuda.Event = torch.cuda.Stream = kernel
    os.environ["VLLM_KIMI_K3_GEMM_AR"] = "0"
    registry._run_in_subprocess = lambda function: function()


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from tensors_in(each)


class Origins(TorchFunctionMode):
    """Follows the files' tensors through the loader's operations. Views share a storage, so that is what is marked."""

    def __init__(self, weights):
        super().__init__()
        # A storage that is a key stays alive, so no other can be mistaken for it.
        self.names = defaultdict(set, {tensor.untyped_storage(): {name} for name, tensor in weights.items()})
        self.cast = set()

    def of(self, tensors):
        return set().union(*(self.names.get(tensor.untyped_storage(), ()) for tensor in tensors))

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        is_copy = function.__name__ in ("copy_", "__setitem__")
        if outputs := [arguments[0]] if is_copy else list(tensors_in(result)):
            inputs = list(tensors_in(arguments[1:] if is_copy else arguments))
            names = self.of(inputs)
            for output in outputs:
                self.names[output.untyped_storage()] |= names
            dtypes = {tensor.dtype for tensor in (*inputs[-1:], *outputs)}
            is_cast = (is_copy or function.__name__ == "to") and len(dtypes) > 1
            if is_cast and min(each.itemsize for each in dtypes) == 1:
                self.cast |= names
        return result


def is_unfilled(parameter):
    """Integers may have every bit set by chance, but not for eight bytes on end."""
    unset = parameter.data.contiguous().view(-1).view(torch.uint8).numpy()
    if parameter.is_floating_point():
        return bool((unset.view(f"i{parameter.itemsize}") == -1).any())
    return bytes([UNFILLED]) * min(8, unset.size) in unset.tobytes()


def load(folder):
    """vLLM's model, and the faults of its loading."""
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    settings = {"skip_tokenizer_init": True, "dtype": "bfloat16", "enforce_eager": True, "max_model_len": 64}
    config = VllmConfig(model_config=ModelConfig(model=folder, **settings))
    files = sorted(Path(folder).glob("*.safetensors"))
    weights = {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, backend="gloo")
        ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        for parameter in needed_parameters(model).values():
            parameter.untyped_storage().fill_(UNFILLED)
        with Origins(weights) as origins:
            model.load_weights(iter(weights.items()))
    used = origins.of([*model.parameters(), *model.buffers()])
    faults = [f"unfilled {name}" for name, parameter in needed_parameters(model).items() if is_unfilled(parameter)]
    faults += [f"ignored {name}" for name in weights if name not in used and not name.endswith("weight_shape")]
    return model, faults + [f"cast {name}" for name in origins.cast]


def needed_parameters(model):
    named = model.named_parameters()
    return {name: each for name, each in named if each.numel() and each.is_cpu and not OPTIONAL.search(name)}


def faults_of(folder, dense):
    try:
        model, faults = load(folder)
        faults = faults or (list(differences(model, dense)) if dense else [])
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return [
            " ".join(f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}".split())[:400]
        ]
    return sorted({re.sub(r"\.\d+\.", ".N.", fault) for fault in faults})


def differences(model, dense):
    held = dict(model.named_parameters())
    for name, expected in needed_parameters(dense).items():
        found = values_of(held, name, expected.shape)
        # In a dense Qwen4, vLLM appends the rows of the indexer to those of the attention.
        expected = expected.float()[: len(found) if found is not None and "qkv_proj" in name else None]
        # Four bits cost a tenth of a row's length, and a misplaced row more than all of it.
        if found is None or not ((found - expected).norm(dim=-1) <= 0.3 * expected.norm(dim=-1)).all():
            yield f"differs {name}"


def values_of(held, name, shape):
    """What a kernel would make of a parameter, with its scales and zero points. vLLM pads some at their ends."""
    codes, scales = held.get(f"{name}_packed", held.get(name)), held.get(f"{name}_scale", held.get(f"{name}_scale_inv"))
    if codes is None:
        return None
    if scales is None or codes.dtype in DENSE_TYPES:
        return codes.float()[tuple(map(slice, shape))]
    if codes.dtype == torch.uint8:
        codes = FP4[unpacked(codes, 4).long()]
    elif codes.dtype == torch.int32:
        bits = 32 * codes.shape[-1] // shape[-1]
        codes, zeros = unpacked(codes, bits), held.get(f"{name}_zero_point")
        codes = codes - (2 ** (bits - 1) if zeros is None else spread(unpacked(zeros.mT, bits).mT, codes.shape))
    scales = 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    # A kernel takes one global scale for all that is fused.
    if (overall := held.get(f"{name}_global_scale")) is not None:
        scales = scales / overall.reshape(*shape[:-2], 1, -1)[..., :1]
    return (codes.float() * spread(scales, codes.shape))[tuple(map(slice, shape))]


def unpacked(words, bits):
    shifts = torch.arange(0, 8 * words.itemsize, bits, dtype=words.dtype)
    return ((words[..., None] >> shifts) & (2**bits - 1)).flatten(-2)


def spread(grid, shape):
    """One value for each weight, from one for each row, group or block."""
    rows, columns = shape[-2:]
    height, width = (1, columns // grid.shape[-1]) if grid.shape[-2] >= rows else (BLOCK, BLOCK)
    return grid.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]


def answer(folders, like):
    try:
        dense = like and load(like)[0]
    except Exception as error:
        return [[f"the dense folder does not load: {error!r}"]] * len(folders)
    return [faults_of(folder, dense) for folder in folders]


def serve():
    # vLLM logs to the standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    import_vllm()
    replace_kernels()
    gc.freeze()
    for request in sys.stdin:
        # vLLM keeps global state, so each request gets a process.
        if not os.fork():
            print(json.dumps(answer(*json.loads(request))), file=answers, flush=True)
            os._exit(0)
        if os.wait()[1]:
            sys.exit("vLLM's loader crashed.")


if __name__ == "__main__":
    serve()
