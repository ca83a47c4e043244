"""Fills the tables of docs/benchmarks.md from measured cases. It shows users a choice of them, and no targets."""

import re
from collections.abc import Iterable

from case import AFTER_IMPORTS, Result
from features.cores import FOLDERS, GGUF

Measured = dict[str, dict[str, Result]]

# Each job with its case and its peer's label. A further label is ours, where that is not "weightcast".
BESIDE_PEERS = {
    "Llama to Q4_K_M": ("q4_k_m", "script and llama-quantize"),
    "Qwen3.5-MoE to Q4_K_M": ("qwen3.5", "script and llama-quantize"),
    "Llama to Q8_0": ("q8_0", "script"),
    "GGUF to Q4_K_M, with an importance matrix": ("imatrix-q4_k_m", "llama-quantize"),
    "GGUF to Q3_K_M, with an importance matrix": ("imatrix-q3_k_m", "llama-quantize"),
    "Llama to `fp8_dynamic`": ("fp8_dynamic", "llmcompressor"),
    "Llama to `w4a16`": ("w4a16", "llmcompressor"),
    "Llama to `nvfp4a16`": ("nvfp4a16", "llmcompressor"),
    "Llama to MLX's `4bit`": ("4bit", "mlx_lm.convert"),
    "LoRA into the Llama": ("lora", "peft"),
    "The same, and to `nvfp4a16`": ("lora-nvfp4a16-peers", "peft, then llmcompressor"),
    "Mean of three Llamas": ("average", "torch"),
    "Flux to ComfyUI's FP8": ("flux-fp8", "torch"),
    "kohya's LoRA into Flux": ("flux-kohya", "torch"),
    "0.8 GB of block FP8 to BF16": ("dequantize", "torch"),
    "1.5 GB, F32 to BF16": ("bf16", "torch"),
    "The same, from a cold cache": ("cold", "torch"),
    "1.5 GB, all transposed": ("transposed", "torch"),
    "50,000 tensors of 10 KB": ("many", "torch"),
    "1.5 GB, `.pt` to `.zt`": ("zt", "ztensor"),
    "`diff` of 1.5 GB": ("diff", "torch"),
    "`load_file` of 1.5 GB, after imports": ("load", "torch.load", "weightcast .pt, checked"),
    "`planes` on distilgpt2, after imports": ("planes-2", "ZipNN packs", "weightcast packs"),
}
ALONE = {
    "Start-up: converting three tensors": ("start", "weightcast convert, 3 tensors"),
    "1.5 GB in ZeRO-3 on 8 ranks, to BF16": ("zero-3", "weightcast"),
    "1.5 GB in FSDP2 on 8 ranks, to BF16": ("fsdp", "weightcast"),
    "The model from a DCP of 128 ranks and 111,000 tiny chunks": ("dcp-128", "weightcast"),
    "139,000 tiny tensors in 163 shards, dequantized and quantized": ("scale", "weightcast"),
    "Rows of 53,248 columns to `fp8_block`": ("wide-fp8", "weightcast"),
    "compressed-tensors' INT4 to 1 GB of BF16": ("dequantize-4", "weightcast, INT4"),
    "GPTQ to 1 GB of BF16": ("dequantize-others", "weightcast, GPTQ"),
    "gpt-oss to 1 GB of BF16": ("dequantize-gpt-oss", "weightcast"),
    "1.5 GB, F32 to BF16, with `--checksums`": ("checksums", "weightcast"),
}
DELTAS = {"A step of training SmolLM2-135M": "delta-step", "DistilBERT's SST-2 fine-tune": "delta-fine-tune"}


def table(headings: str, rows: Iterable[Iterable[str]]) -> str:
    """A heading that ends with a colon is that of numbers."""
    names = headings.split(" | ")
    rule = "|".join("--:" if name.endswith(":") else "---" for name in names)
    lines = [f"| {' | '.join(row)} |\n" for row in ([name.rstrip(":") for name in names], *rows)]
    return f"{lines[0]}|{rule}|\n{''.join(lines[1:])}"


def cost(result: Result) -> tuple[str, str]:
    return f"{result.seconds:.2f}", f"{result.mib:,.0f}"


def beside_peer(results: dict[str, Result], peer: str, label: str = "weightcast") -> tuple[str, ...]:
    ours, theirs = results[label], results[peer]
    working = theirs.reported.get(AFTER_IMPORTS)
    ratios = f"{theirs.seconds / ours.seconds:.1f}", f"{working / ours.seconds:.1f}" if working else ""
    return *cost(ours), peer.removesuffix(" packs"), f"{theirs.mib:,.0f}", *ratios


def on_two_cores(measured: Measured, scheme: str) -> tuple[str, ...]:
    results = measured["second-core-gguf" if scheme in GGUF else "second-core"]
    one, two = (results[f"{scheme} on {count}"].reported["working"] for count in (1, 2))
    shares = measured["serial"][scheme].reported
    return f"`{scheme.removeprefix('MLX ')}`", f"{one / two:.2f}", f"{shares['gil']:.1%}", f"{shares['turn']:.1%}"


def delta(results: dict[str, Result]) -> tuple[str, ...]:
    whole = results["XOR rebuilds"].output_bytes
    ours, theirs = results["weightcast writes"], results["tuned XOR writes"]
    sizes = (f"{each.output_bytes / whole:.2%}" for each in (ours, theirs))
    return next(sizes), *cost(ours), next(sizes), f"{theirs.seconds:.2f}"


def filled(page: str, measured: Measured) -> str:
    """Each table replaces the first one under its heading."""
    tables = {
        "Beside the usual tools": table(
            "Job | Seconds: | MiB: | Peer | Its MiB: | Times as fast: | After its imports:",
            ((job, *beside_peer(measured[case], *labels)) for job, (case, *labels) in BESIDE_PEERS.items()),
        ),
        "Other jobs": table(
            "Job | Seconds: | MiB:", ((job, *cost(measured[case][label])) for job, (case, label) in ALONE.items())
        ),
        "More cores": table(
            "Scheme | Speed on two cores: | With the GIL: | Writing in order:",
            (on_two_cores(measured, scheme) for scheme in GGUF | FOLDERS),
        ),
        "Deltas": table(
            "Change | Size: | Seconds: | MiB: | XOR's size: | XOR's seconds:",
            ((change, *delta(measured[case])) for change, case in DELTAS.items()),
        ),
    }
    for heading, text in tables.items():
        page = re.sub(rf"(?ms)(^## {heading}\n.*?)(?:^\|[^\n]*\n)+", rf"\g<1>{text}", page, count=1)
    return page


NEEDED = {case for case, *_ in (*BESIDE_PEERS.values(), *ALONE.values())}
NEEDED |= {*DELTAS.values(), "serial", "second-core", "second-core-gguf"}
