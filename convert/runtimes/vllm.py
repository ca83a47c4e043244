"""vLLM loads transformers' folders, and takes some quantized layers that transformers does not."""

from weightcast.families.family import family_named
from weightcast.families.vllm_types import LACKING
from weightcast.runtimes.libraries import Transformers


class Vllm(Transformers):
    name = "vllm"

    def takes(self, model_type: str) -> bool:
        """Of a type without a family, nothing is known."""
        return family_named(model_type) is not None and model_type not in LACKING


RUNTIME = Vllm()
