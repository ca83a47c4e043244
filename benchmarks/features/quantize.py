"""--quantize beside llmcompressor's `model_free_ptq`, which writes the same tensors."""

from case import Case, Target, after_imports, ours

SCHEMES = ("fp8_dynamic", "fp8_block", "w4a16", "nvfp4a16")
# The routers and the small parts of linear attention, which we leave dense too.
DENSE_IN_MOE = "mlp.gate shared_expert_gate in_proj_a in_proj_b conv1d"


def model_free(source: str, output: str, scheme: str, *dense: str) -> None:
    from llmcompressor import model_free_ptq

    ignore = ["lm_head", "model.embed_tokens", *(f"re:.*{name}$" for name in dense)]
    with after_imports():
        model_free_ptq(source, output, scheme=scheme.upper(), ignore=ignore, device="cpu")


CASES = {
    scheme: Case(
        f"1 GB Llama to {scheme}",
        {
            "weightcast": ours("llama", f"--quantize {scheme}", "out"),
            "llmcompressor": f"llmcompressor quantize.model_free <llama >out {scheme}",
        },
        (Target("llmcompressor", 12),),
        most_mib=96,
        runs=3,
    )
    for scheme in SCHEMES
}
CASES["nvfp4a16-moe"] = Case(
    "1 GB mixture of experts to nvfp4a16",
    {
        "weightcast": ours("qwen3.5-moe", "--quantize nvfp4a16 --runtime vllm", "out"),
        "llmcompressor": f"llmcompressor quantize.model_free <qwen3.5-moe >out nvfp4a16 {DENSE_IN_MOE}",
    },
    (Target("llmcompressor", 15),),
    most_mib=96,
    runs=3,
)
