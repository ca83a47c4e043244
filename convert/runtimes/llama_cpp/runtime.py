"""llama.cpp as a runtime, which loads GGUF. `inspect` needs little of it, so most is imported late."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from weightcast.families.family import Fields, family_named
from weightcast.formats.common.errors import Error
from weightcast.formats.common.remarks import Remark, note
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Writer
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.gguf.keys import typed
from weightcast.formats.gguf.metadata import ARCHITECTURE_KEY, U32, encode_value
from weightcast.formats.registry import formats
from weightcast.formats.registry.record import Format
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.models.file_names import ADAPTER_STEM, MODULES_NAME, TOKENIZER_FILES
from weightcast.models.model import Model, RuntimeLayout
from weightcast.places import place_at
from weightcast.places.base import Place
from weightcast.runtimes.llama_cpp import loadable
from weightcast.runtimes.llama_cpp.catalog import family_as_run, family_in_file
from weightcast.runtimes.llama_cpp.keys import POOLING_KEY, XIELU_PREFIX, Architecture
from weightcast.runtimes.llama_cpp.layout import (
    COMFYUI,
    DENOISERS,
    EMBEDDING,
    GGUF,
    LLAMA_CPP,
    PROJECTOR,
    architecture_of,
    is_diffusion_model,
    is_for_comfyui,
    placed_rules,
)
from weightcast.runtimes.llama_cpp.metadata import as_header, into_gguf, out_of_gguf, typed_as_given
from weightcast.runtimes.llama_cpp.precision import with_needed_types
from weightcast.runtimes.llama_cpp.projector_beside import (
    is_projector_file,
    note_projector_left,
    without_projector_files,
)
from weightcast.transforms.base import Outcome, PlanContext
from weightcast.transforms.metadata import ensure_held
from weightcast.transforms.quantization import comfyui
from weightcast.transforms.runtime import Placed, Runtime, copies_side_files
from weightcast.transforms.side_files import SideFiles

if TYPE_CHECKING:
    from weightcast.models.tokenizers.vocabularies import Tokens
    from weightcast.transforms.quantization.scheme import Scheme
    from weightcast.transforms.sizing.menu import TypeMenu

_FILES_READ: tuple[str, ...] = (CONFIG_NAME, "generation_config.json", "chat_template.json", *TOKENIZER_FILES)
_FILES_READ += ("preprocessor_config.json", "processor_config.json")
_FILES_READ += ("config_sentence_transformers.json",)
_MORE_TEMPLATES = "additional_chat_templates/"


class LlamaCpp(Runtime):
    name = LLAMA_CPP
    formats = (GGUF,)
    embeds_side_files = True
    holds_blocks = True
    puts_outputs_first = True
    scaled_8_bit_scheme = "q8_0"
    usual_4_bit_scheme = "q4_k_m"

    def takes(self, model_type: str) -> bool:
        return (family := family_named(model_type)) is not None and family.layout(Architecture) is not None

    def schemes(self) -> Mapping[str, "Scheme"]:
        from weightcast.runtimes.llama_cpp.mixes import MIXES

        return MIXES

    def type_menu(self) -> "TypeMenu":
        from weightcast.runtimes.llama_cpp.menu import GgufMenu

        return GgufMenu()

    def files_read(self, model: Model) -> Mapping[str, Place | bytes]:
        if self.layout_in(model.index) or model.folder + CONFIG_NAME not in model.files:
            return {}
        return {
            path: content
            for path, content in model.files.items()
            if (name := path.removeprefix(model.folder)) in _FILES_READ or name.startswith(_MORE_TEMPLATES)
        }

    def loads_beside(self, path: str) -> bool:
        return is_projector_file(path)

    def with_own_blocks(self, model: Model, context: PlanContext) -> Model:
        has_codes = any(name.endswith("_blocks") for name in model.tensors)
        if not (has_codes and model.config and self.files_read(model)):
            return model
        from weightcast.runtimes.llama_cpp.language.mxfp4 import with_experts_in_blocks

        return with_experts_in_blocks(model, model.config, context)

    def joined(self, models: Sequence[Model]) -> Sequence[Model]:
        if not any(MODULES_NAME in model.files for model in models) or self.layout_in(models[0].index):
            return models
        from weightcast.runtimes.llama_cpp.embedders.to_gguf import joined

        return joined(models)

    def lay_out(self, model: Model, context: PlanContext, *, text_only: bool) -> Sequence[Model]:
        if layout := self.layout_in(model.index):
            if model.files_from and context.output and not context.output.is_folder:
                context.warn(
                    "files-from-unused",
                    "--files-from has no effect, since the source has its settings and tokenizer inside.",
                )
            if text_only:
                model = without_projector_files(model, context) if copies_side_files(context) else model
            elif EMBEDDING in model.tensors and not (copies_side_files(context) and context.source.is_model_folder):
                note_projector_left("Give that to llama.cpp with --mmproj, along with the result.", context)
            return [with_needed_types(replace(model, layout=layout))]
        is_copy = any(tensor.block_type for tensor in model.tensors.values())
        if is_diffusion_model(model) and not (is_copy or loadable.asks_for_bare(model, context)):
            from weightcast.runtimes.llama_cpp.denoisers import laid_out

            if denoiser := laid_out(model, context):
                return [denoiser]
        parts: Sequence[Model] = [model]
        if model.stem == ADAPTER_STEM:
            if (base := context.earlier(SideFiles).files_from) and not loadable.asks_for_bare(model, context):
                from weightcast.runtimes.llama_cpp.adapter import adapter_for_llama_cpp

                parts = [adapter_for_llama_cpp(model, place_at(base), context)]
        elif model.config is not None and model.folder + CONFIG_NAME in model.files:
            from weightcast.runtimes.llama_cpp.embedders.to_gguf import with_ending

            parts = [with_needed_types(part) for part in with_ending(model, model.config, context, text_only)]
        # What llama.cpp needs of the side files is now in the metadata.
        return parts if model.index.format == GGUF else [replace(part, files={}, config=None) for part in parts]

    def encode(self, model: Model, converter: DTypeConverter, context: PlanContext) -> Model:
        from weightcast.runtimes.llama_cpp.mixes import with_blocks

        if is_for_comfyui(model):
            from weightcast.runtimes.llama_cpp.denoisers import with_loadable_types

            model = with_loadable_types(model, context)
        return with_blocks(model, converter, context)

    def metadata_for(
        self, model: Model, kept: Mapping[str, Any], given: Mapping[str, Any], context: PlanContext
    ) -> dict[str, Any]:
        metadata = into_gguf(model, kept, context)
        if is_for_comfyui(model):
            # Without it, ComfyUI-GGUF guesses the architecture, and fails for some.
            metadata.setdefault(ARCHITECTURE_KEY, architecture_of(model))
        metadata |= typed_as_given(given, metadata)
        if f"{metadata.get(ARCHITECTURE_KEY)}.{POOLING_KEY}" in given:
            context.remarks.withdraw("pooling-assumed")
        if len(kept) < len(model.metadata):
            loadable.ensure_keys_kept(model, metadata, context)
        return metadata

    def ensure_loadable(self, model: Model, context: PlanContext) -> None:
        if is_for_comfyui(model):
            from weightcast.runtimes.llama_cpp.denoisers import ensure_one_file

            ensure_one_file(model, context)
        loadable.ensure_loadable(model, context)

    def for_model(self, model: Model, context: PlanContext) -> Runtime:
        return _FOR_DENOISER if is_for_comfyui(model) else self

    def review(self, outcome: Outcome) -> None:
        if not all(self.layout_in(model.index) for model in outcome.models):
            from weightcast.runtimes.strictness import refuse_broken_tie

            refuse_broken_tie(outcome)
            if any(model.stem == ADAPTER_STEM for model in outcome.models):
                from weightcast.runtimes.llama_cpp.adapter import refuse_spoiled_factors

                refuse_spoiled_factors(outcome)

    def placed_rules(self, config: Config) -> Iterable[Placed]:
        return placed_rules(Fields(config, family)) if (family := family_as_run(config)) else ()

    def imatrix_keys(self, file: str, dataset: str, entries: int, chunks: int) -> Mapping[str, Any]:
        keys = {"file": file, "dataset": dataset, "entries_count": U32(entries), "chunks_count": U32(chunks)}
        return {f"quantize.imatrix.{key}": value for key, value in keys.items() if value}

    def layout_in(self, index: Index) -> RuntimeLayout | None:
        """Another format may have this key too, but not the typed keys behind it."""
        architecture = index.metadata.get(ARCHITECTURE_KEY) if index.format == GGUF else None
        if architecture is None:
            return None
        return RuntimeLayout(COMFYUI if architecture in DENOISERS else self.name, str(architecture))

    def model_type_in(self, index: Index, config: Config) -> str | None:
        with suppress(Error):
            return family_in_file(index.metadata.get(ARCHITECTURE_KEY, ""), index.metadata).model_type
        return None

    def has_own_names(self, model: Model) -> bool:
        is_adapter = any(name.endswith(".weight.lora_a") for name in model.tensors)
        is_denoiser = (layout := self.layout_in(model.index)) is not None and layout.runtime == COMFYUI
        return EMBEDDING in model.tensors or is_adapter or is_denoiser or self.is_projector(model.index)

    def is_projector(self, index: Index) -> bool:
        return self.layout_in(index) == RuntimeLayout(self.name, PROJECTOR)

    def remarks_on_kind(self, index: Index) -> Iterable[Remark]:
        if self.is_projector(index):
            yield note("gguf-vision-part", "This is a model's vision or audio part. llama.cpp takes it with --mmproj.")
        elif index.metadata.get("general.type") == "adapter":
            yield note("gguf-adapter", "This is an adapter. llama.cpp takes it with --lora, along with its base model.")

    def as_source(self, tensors: Sequence[Tensor], metadata: Mapping[str, Any]) -> Index | None:
        if ARCHITECTURE_KEY not in metadata:
            return None
        metadata = typed_as_given(metadata, {})
        ensure_held(formats.named(GGUF).load_writer(), metadata)
        return Index(GGUF, tensors, metadata)

    def with_true_shapes(self, model: Model, context: PlanContext) -> Model:
        return comfyui.with_true_shapes(model, context)

    def restore(self, model: Model, context: PlanContext) -> Sequence[Model]:
        if not (layout := self.layout_in(model.index)):
            return [model]
        if layout.runtime == COMFYUI:
            from weightcast.runtimes.llama_cpp.denoisers import for_diffusers

            return [for_diffusers(model, context)]
        from weightcast.runtimes.llama_cpp.embedders.from_gguf import restored

        note_projector_left("It can't be turned back into transformers' layout.", context)
        return restored(model, model.index.metadata[ARCHITECTURE_KEY], context)

    def plain_metadata(self, model: Model, kept: Mapping[str, Any], writer: type[Writer]) -> Mapping[str, Any]:
        return out_of_gguf(model, kept, writer({}, None))

    def split_off_header(
        self, model: Model, planned: dict[str, Any], given: Mapping[str, Any]
    ) -> tuple[bytes | None, dict[str, Any]]:
        return as_header(planned, model.index.metadata, given)

    def embedded_tokens(self, model: Model) -> "Tokens | None":
        from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import tokens_in_gguf

        return tokens_in_gguf(model.index.metadata)

    def embedded_settings(self, metadata: Mapping[str, Any]) -> Mapping[str, object]:
        """The other keys name the model, follow from its types, or repeat the end tokens for Ollama."""
        own = f"{metadata.get(ARCHITECTURE_KEY)}."
        wanted = (ARCHITECTURE_KEY, "general.sampling.", "adapter.", "comfy.", "tokenizer.", XIELU_PREFIX, own)
        keys = [key for key in metadata if str(key).startswith(wanted) and key != "tokenizer.ggml.eos_token_ids"]
        # A value is compared as a file would hold it, since a setting is rounded to F32 only then.
        return {key: encode_value(typed(key, metadata[key])) for key in keys}


class _DenoiserLoaders(LlamaCpp):
    name = "ComfyUI-GGUF"

    def loads_shards(self, model: Model, format: Format, *, is_asked_for: bool) -> bool:
        return False


_FOR_DENOISER = _DenoiserLoaders()
RUNTIME = LlamaCpp()
