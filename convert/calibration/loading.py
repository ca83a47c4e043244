"""Loads a model in transformers, which is given only a local folder of dense safetensors, and never runs its code."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from weightcast.api.convert import convert
from weightcast.common import stopping
from weightcast.common.logs import tell
from weightcast.families.family import Fields
from weightcast.formats.common.errors import (
    DamagedError,
    Error,
    OptionError,
    OutOfMemoryError,
    UnsupportedError,
    accessing,
)
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.roles import GENERATING_CLASS, is_in_a_tower
from weightcast.formats.io.scratch_folder import default_scratch_folder
from weightcast.models.config import CONFIG_NAME, Config, config_or_empty, read_config
from weightcast.models.open import Source
from weightcast.places.local import LocalPlace
from weightcast.runtimes.llama_cpp.catalog import family_as_run
from weightcast.transforms.quantization.settings import scheme_in

_INERT = {"trust_remote_code": False, "local_files_only": True}
# A config may name a kernel from the Hub. The plain ones also compute each expert's product apart.
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
_REPORTING = {"output_loading_info": True, "ignore_mismatched_sizes": True}


class Subject:
    """The model that is calibrated. Closing this removes any copy of it, and puts back the libraries' settings."""

    def __init__(
        self, source: Source, bases: Sequence[str], device: str | None, threads: int | None, scratch_dir: str | None
    ) -> None:
        self.device = _usable(device)
        config = config_or_empty(source.folder.child(CONFIG_NAME))
        is_quantized = bool(scheme_in(config)) or any(tensor.block_type for tensor in source.index.tensors)
        if config and source.is_folder:
            # An unsuitable model is refused before it is fetched.
            _fields(config)
        with ExitStack() as resources:
            resources.enter_context(_library_settings(threads))
            self._folder = source.place.path
            if is_quantized or not _is_plain(source):
                tell("The model is first copied to the scratch folder, as dense safetensors.")
                parent = scratch_dir or default_scratch_folder()
                with accessing("make a scratch folder", parent):
                    scratch = tempfile.TemporaryDirectory(prefix="weightcast-", dir=parent)
                self._folder = os.path.join(resources.enter_context(scratch), "model")
                convert(
                    source.place.path,
                    self._folder,
                    variant=source.variant,
                    base=bases,
                    dequantize=is_quantized,
                    fsync=False,
                    threads=threads,
                    progress=lambda done, total: stopping.check(),
                )
            self.config = _fields(config_or_empty(LocalPlace(self._folder).child(CONFIG_NAME)))
            self._resources = resources.pop_all()

    @property
    def context_length(self) -> int:
        lengths = (self.config.get(name) for name in ("max_position_embeddings", "n_positions"))
        return next((each for each in lengths if isinstance(each, int) and each > 0), 2**31)

    def tokenizer(self) -> Any:
        with _explaining("tokenizer"):
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self._folder, **_INERT)
        # Without its files, transformers makes a tokenizer that has only special tokens.
        if not set(tokenizer("a b").input_ids) - set(tokenizer.all_special_ids):
            raise UnsupportedError("the model has no tokenizer", "Copy the tokenizer's files into its folder.")
        if not tokenizer.chat_template:
            processors = LocalPlace(self._folder).child("chat_template.json")
            tokenizer.chat_template = config_or_empty(processors).get("chat_template")
        return tokenizer

    def network(self) -> Any:
        with _explaining("model"):
            config = transformers.AutoConfig.from_pretrained(self._folder, **_INERT)
            has_towers = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            loader: Any = transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM
            network, found = loader.from_pretrained(
                self._folder, dtype=self._dtype(config.dtype), use_safetensors=True, **_INERT, **_PLAIN, **_REPORTING
            )
            remedy = "Give a whole model that generates text, with the config that belongs to it."
            # transformers fills these with random numbers.
            if missing := sorted(name for name in found["missing_keys"] if not is_in_a_tower(name)):
                raise DamagedError(f"the checkpoint lacks {listed(missing)}", remedy)
            if misfits := sorted(name for name, *_ in found["mismatched_keys"]):
                raise DamagedError(f"{CONFIG_NAME} gives other shapes for {listed(misfits)}", remedy)
            return network.requires_grad_(False).eval().to(self.device)

    def _dtype(self, stored: object) -> torch.dtype:
        """Gradients vanish in F16, and BF16 is very slow on a CPU that has no instructions for it."""
        features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        has_bf16 = self.device.type != "cpu" or any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
        return torch.bfloat16 if has_bf16 and stored in (torch.bfloat16, torch.float16) else torch.float32

    def close(self) -> None:
        self._resources.close()


def _is_plain(source: Source) -> bool:
    """Whether transformers can be given the model as it lies."""
    if not (isinstance(source.place, LocalPlace) and source.is_folder and source.index.format == "safetensors"):
        return False
    # transformers would follow an adapter's config to another model.
    if source.variant or source.folder.existing_files(["adapter_config.json"]):
        return False
    # A conversion mends the encoding of a config that Windows has saved.
    found = read_config(place := source.folder.child(CONFIG_NAME))
    return found is None or found[1] == Path(place.path).read_bytes()


def _fields(config: Config) -> Fields:
    if not config:
        raise UnsupportedError(f"the model has no {CONFIG_NAME}", "Give a model's folder, with config and tokenizer.")
    if (family := family_as_run(config)) is None:
        raise UnsupportedError(
            f"an importance matrix has GGUF's names, and the model type {quoted(config.get('model_type'))} has none",
            "Quantize it without one.",
        )
    if family.model_class and not re.search(GENERATING_CLASS, family.model_class):
        raise UnsupportedError("the model is an encoder, and predicts no next token", "Use llama-imatrix, or --tune.")
    return Fields(config, family)


def _usable(name: str | None) -> torch.device:
    try:
        chosen = name or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        (probe := torch.zeros(1, device=chosen)).item()
        return probe.device
    # torch's class for this error depends on the device.
    except Exception as error:
        raise OptionError(f"the device can't be used: {str(error).splitlines()[0]}", "Pass --device cpu.") from error


@contextmanager
def _library_settings(threads: int | None) -> Iterator[None]:
    """transformers' own bars and advice would get in the way of ours."""
    logging: Any = transformers.utils.logging
    with ExitStack() as undoing:
        undoing.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled():
            undoing.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        if threads:
            undoing.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield


@contextmanager
def _explaining(part: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError("the model does not fit on the device", "Pass --device cpu.") from error
    # transformers raises errors of every class.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UnsupportedError(
            f"transformers {transformers.__version__} can't load the {part}: {reason}",
            "Check that its files are whole, and run `pip install --upgrade transformers`. A model's own code is never "
            "run, so for one that needs it, convert to GGUF and use llama-imatrix.",
        ) from error
