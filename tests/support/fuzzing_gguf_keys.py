"""The fuzzing target for the way back from GGUF. The first byte picks a stored model, and the rest are its keys."""

from dataclasses import replace
from functools import cache

from support import GOLDEN, gguf_files
from support.fuzzing_side_files import Text
from weightcast.common.options import from_keywords
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.registry import parsing
from weightcast.models.config import json_bytes
from weightcast.models.open import Source
from weightcast.places import place_at
from weightcast.runtimes.llama_cpp.runtime import RUNTIME
from weightcast.transforms.base import PlanContext
from weightcast.transforms.dequantize import Dequantize

FILES = sorted(path for path in (GOLDEN / "frozen").glob("*.gguf") if not path.name.startswith(("gguf", "mmproj")))
FILES.remove(GOLDEN / "frozen/llama-lora.gguf")
# With these, the tokenizer is not rebuilt. It has targets of its own.
TOKENIZER = dict.fromkeys(("tokenizer.json", "tokenizer_config.json"), json_bytes({}))


@cache
def stored(path):
    """The file's source, and its Model with dense tensors."""
    source = Source(place_at(path))
    context = PlanContext(source, publishes=False, delivers=False)
    return source, from_keywords(Dequantize, {"dequantize": True}).apply_to_all(source.models, context)[0]


def restored(path, metadata):
    source, model = stored(path)
    model = replace(model, metadata=metadata, index=replace(model.index, metadata=metadata), files=TOKENIZER)
    return RUNTIME.restore(model, PlanContext(source, publishes=False, delivers=False))


class StoredModel(Text):
    def parse(self):
        metadata = parsing.parse(MemorySource(self.data[1:], "model.gguf")).metadata
        return restored(FILES[sum(self.data[:1]) % len(FILES)], metadata)


def seeds():
    vocabulary = tuple(
        f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "merges", "scores", "precompiled_charsmap")
    )
    sampling = {"general.sampling.temp": ("f64", 0.7), "general.sampling.top_k": ("i32", 20)}
    for number, path in enumerate(FILES):
        keys = {key: value for key, value in gguf_files.keys_in(path).items() if key not in vocabulary}
        if path.name.startswith("wan"):
            keys["comfy.gguf.orig_shape.blocks.0.ffn.2.weight"] = ("array", ("i32", [32, 256]))
        yield bytes([number]) + gguf_files.to_bytes({}, keys | sampling)


TARGETS = {"gguf-keys": (lambda: list(seeds()), StoredModel)}
