"""vLLM loads transformers' folders, and takes some quantised layers that transformers does not."""

from weightcast.families.family import family_named
from weightcast.runtimes.libraries import Transformers


class Vllm(Transformers):
    name = "vllm"

    def takes(self, model_type: str) -> bool:
        return family_named(model_type) is not None


RUNTIME = Vllm()
