"""--quantize beside llmcompressor's `model_free_ptq`, which writes the same tensors."""

from case import Case, Target, after_imports, ours

SCHEMES = ("fp8_dynamic", "fp8_block", "w4a16", "nvfp4a16")


def model_free(source: str, output: str, scheme: str) -> None:
    from llmcompressor import model_free_ptq

    with after_imports():
        model_free_ptq(source, output, scheme=scheme.upper(), ignore=["lm_head", "model.embed_tokens"], device="cpu")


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
