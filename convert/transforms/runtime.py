"""What a runtime is: the program that will load a model. It owns the layout, the types, file names and side files.

Transforms know only this contract, and never ask which runtime they have. `runtime_for` gives that of the output, and
`runtime_of` the one that a source was written for. Every method has a default that suits a folder of ordinary weights,
so a runtime overrides only what is particular to it. The runtimes lie in runtimes/, and are imported by name when they
are needed, as families are.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from weightcast.common.options import TEXT, flag, option
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.remarks import Remark
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Writer
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.registry.record import Format
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.models.file_names import ADAPTER_STEM, output_stem
from weightcast.models.model import Model, RuntimeLayout
from weightcast.places.base import Place
from weightcast.transforms.base import Keeping, Outcome, PlanContext, Transform

if TYPE_CHECKING:
    from weightcast.families.family import Block, Spec
    from weightcast.families.rules import Rule
    from weightcast.models.tokenizers.vocabularies import Tokens
    from weightcast.transforms.quantization.scheme import Scheme
    from weightcast.transforms.sizing.menu import TypeMenu

# The module that has each runtime as its `RUNTIME`.
_MODULES = {
    "transformers": "libraries",
    "vllm": "vllm",
    "llama.cpp": "llama_cpp.runtime",
    "mlx": "mlx.runtime",
    "diffusers": "diffusers",
    "comfyui": "comfyui",
}
_RUNTIME_BY_FORMAT = {"gguf": "llama.cpp"}
# A runtime that shares its format with others marks its files, with `format` in their metadata.
_RUNTIME_BY_MARK = {"mlx": "mlx"}
Change = Callable[[Tensor], Tensor]


class Placed(Protocol):
    """A family's rule in its block, with the tensors that it takes and the whole names of those that it makes."""

    @property
    def block(self) -> "Block": ...

    @property
    def rule(self) -> "Rule": ...

    @property
    def specs(self) -> Sequence["Spec"]: ...

    @property
    def names(self) -> Sequence[str]: ...


class Runtime:
    name: str
    # The formats that it loads, the usual one first.
    formats: tuple[str, ...] = ("safetensors",)
    # Whether the config and the tokenizer go into the weights file.
    embeds_side_files = False
    holds_blocks = False
    # Whether it lays out every matrix as [outputs, inputs], whatever the model's own files do.
    puts_outputs_first = False
    loads_variants = True
    loads_folders = True
    # Whether it runs the denoisers of diffusion models.
    runs_denoisers = False
    # The scheme to advise in place of a plain cast to FP8.
    scaled_8_bit_scheme = "fp8"
    usual_4_bit_scheme = "w4a16"

    def takes(self, model_type: str) -> bool:
        """Whether we can write models of this family for it."""
        return True

    # A conversion asks the output's runtime these, in this order.

    def schemes(self) -> Mapping[str, "Scheme"]:
        """What --quantize can make for it, by name."""
        return {}

    def type_menu(self) -> "TypeMenu | None":
        """What --fit can choose from, if each tensor may have a type of its own."""
        return None

    def files_read(self, model: Model) -> Mapping[str, Place | bytes]:
        """The side files that reach the output in some form, where they are not copied."""
        return {}

    def loads_beside(self, path: str) -> bool:
        """Whether this file of further weights stays right when the model beside it is converted."""
        return False

    def with_own_blocks(self, model: Model, context: PlanContext) -> Model:
        """Repack the quantized weights that it can hold without loss. No later step changes their type."""
        return model

    def joined(self, models: Sequence[Model]) -> Sequence[Model]:
        """Make one Model of the components that it takes as one, such as an embedder and its Dense modules."""
        return models

    def lay_out(self, model: Model, context: PlanContext, *, text_only: bool) -> Sequence[Model]:
        """Give the Model the names, shapes and settings that the runtime wants, and mark the types that it needs.

        A vision part that the runtime wants in a file of its own follows as a second Model.
        """
        if text_only and any((model.config or {}).get(name) for name in ("vision_config", "audio_config")):
            raise OptionError(
                f"--text-only is for GGUF and MLX. {self.name} needs every part that {CONFIG_NAME} describes",
                "Leave it out, or end the destination with .gguf.",
            )
        return [model]

    def encode(self, model: Model, converter: DTypeConverter, context: PlanContext) -> Model:
        """Give each tensor its `final_type`, where a cast could not."""
        return model

    def metadata_for(
        self, model: Model, kept: Mapping[str, Any], given: Mapping[str, Any], context: PlanContext
    ) -> dict[str, Any]:
        """What to write, from the part of the Model's metadata that is kept and from the user's own."""
        assert context.output
        return {**runtime_of(model.index.format).plain_metadata(model, kept, context.output.writer), **given}

    def for_model(self, model: Model, context: PlanContext) -> "Runtime":
        """The components of a folder may each have a loader of their own, which then names their files."""
        return self

    def weights_name(self, model: Model, format: Format, variant: str | None) -> tuple[str, str]:
        """The stem and the suffix of the weights files in a folder."""
        return output_stem(model.stem, format), format.folder_suffix

    def loads_shards(self, model: Model, format: Format, *, is_asked_for: bool) -> bool:
        return True

    def ensure_loadable(self, model: Model, context: PlanContext) -> None:
        """Judge the Model as it will be written."""

    def review(self, outcome: Outcome) -> None:
        """Refuse what only the data shows of the Models that it has laid out."""

    # These serve --imatrix.

    def placed_rules(self, config: Config) -> Iterable[Placed]:
        """How `lay_out` makes its tensors from the family's. There are none if it has no layout for this config."""
        return ()

    def imatrix_keys(self, file: str, dataset: str, entries: int, chunks: int) -> Mapping[str, Any]:
        """The metadata that tells which importance matrix was used."""
        return {}

    # These serve to merge an adapter that it has trained into a model of transformers.

    def changed_as_laid_out(
        self, tensors: Mapping[str, Tensor], config: Config, changes: dict[str, Change]
    ) -> dict[str, Tensor]:
        """The tensors that differ after `changes`, which go by its own layout. Each is removed as it is made."""
        return {}

    def copies_tied_head(self, config: Config) -> bool:
        """Whether it holds a tied head as a tensor apart from the embedding."""
        return False

    # These are about a source that was written for it.

    def layout_in(self, index: Index) -> RuntimeLayout | None:
        """The layout of its own that the source declares. Bare weights have none."""
        return None

    def model_type_in(self, index: Index, config: Config) -> str | None:
        """transformers' name for the source's family."""
        return name if isinstance(name := config.get("model_type"), str) else None

    def has_own_names(self, model: Model) -> bool:
        """Whether the tensors have the names of that layout."""
        return False

    def reworked(self, model: Model, config: Config) -> Iterable[str]:
        """The tensors whose values are not as transformers has them, although their names may be."""
        return ()

    def is_projector(self, index: Index) -> bool:
        return False

    def remarks_on_kind(self, index: Index) -> Iterable[Remark]:
        """For `inspect`: what the file is, if it is no whole model."""
        return ()

    def as_source(self, tensors: Sequence[Tensor], metadata: Mapping[str, Any]) -> Index | None:
        """A program's tensors as such a source, if the metadata that it gives declares a layout."""
        return None

    def with_true_shapes(self, model: Model, context: PlanContext) -> Model:
        """Undo what only this runtime would understand of how tensors are stored, on the way to another."""
        return model

    def restore(self, model: Model, context: PlanContext) -> Sequence[Model]:
        """The inverse of `joined` and `lay_out`."""
        return [model]

    def split_off_header(
        self, model: Model, planned: dict[str, Any], given: Mapping[str, Any]
    ) -> tuple[bytes | None, dict[str, Any]]:
        """For a delta: the planned metadata that only this runtime's own format can hold, in that, and the rest."""
        return None, planned

    def plain_metadata(self, model: Model, kept: Mapping[str, Any], writer: type[Writer]) -> Mapping[str, Any]:
        """The metadata as another runtime's format can hold it."""
        return kept

    def embedded_tokens(self, model: Model) -> "Tokens | None":
        return None

    def embedded_settings(self, metadata: Mapping[str, Any]) -> Mapping[str, object]:
        """The config and the tokenizer among the metadata, in a form that `diff` can compare."""
        return {}


@cache
def runtime_named(name: str) -> Runtime:
    runtime: Runtime = import_module(f"weightcast.runtimes.{_MODULES[name]}").RUNTIME
    return runtime


def runtimes() -> Iterable[Runtime]:
    return map(runtime_named, _MODULES)


def runtime_of(format: str | None) -> Runtime:
    return runtime_named(_RUNTIME_BY_FORMAT.get(format or "", "transformers"))


def runtime_of_model(model: Model) -> Runtime:
    """As `runtime_of`, but it also heeds the mark that a runtime has given the file."""
    marked = _RUNTIME_BY_MARK.get(str(model.index.metadata.get("format")), "transformers")
    return runtime_named(_RUNTIME_BY_FORMAT.get(model.index.format, marked))


def runtime_for(context: PlanContext) -> Runtime:
    if context.output and context.output.runtime:
        return runtime_named(context.output.runtime)
    return runtime_of(context.output and context.output.writer.format)


def must_suit(name: str, context: PlanContext) -> bool:
    """Whether this runtime has to load the result. Without --runtime, transformers and vLLM both have to."""
    runtime = runtime_for(context).name
    is_chosen = context.output and context.output.runtime
    return name == runtime or (not is_chosen and (runtime, name) == ("transformers", "vllm"))


def _parse_runtime(given: object, flag: str) -> str:
    if (name := str(given).lower()) not in _MODULES:
        raise OptionError(f"unknown runtime {quoted(given)}", f"For {flag}, choose from {', '.join(_MODULES)}.")
    return name


@dataclass(frozen=True, eq=False)
class RuntimeOption:
    runtime: str | None = option(
        TEXT,
        "NAME",
        f"What will load the result: {', '.join(_MODULES)}. By default a folder suits both transformers and vLLM.",
        _parse_runtime,
    )

    def for_format(self, format: str) -> str | None:
        """The choice as `Output` holds it, unless it contradicts the format."""
        if self.runtime and format in _RUNTIME_BY_FORMAT and runtime_named(self.runtime).runs_denoisers:
            # One GGUF file suits them all, and the runtime of that format writes it.
            return None
        if self.runtime and format not in (formats := runtime_named(self.runtime).formats):
            raise OptionError(
                f"--runtime {self.runtime} is for {' or '.join(formats)} files, and this is {format}",
                f"Leave out --runtime, or write {formats[0]}, with that suffix or with --to {formats[0]}.",
            )
        return self.runtime


def with_implied_runtime(keywords: Mapping[str, Any], format: str = "safetensors") -> Mapping[str, Any]:
    """A scheme that the format's usual runtime lacks stands for the runtime that has it."""
    if keywords.get("runtime") or not keywords.get("quantize"):
        return keywords
    scheme, usual = str(keywords["quantize"]).lower().replace("-", "_"), runtime_of(format)
    owner = next((each for each in runtimes() if format in each.formats and scheme in each.schemes()), usual)
    return keywords if owner is usual else {**keywords, "runtime": owner.name}


def source_layout(model: Model) -> RuntimeLayout | None:
    return runtime_of(model.index.format).layout_in(model.index)


def takes_side_files(context: PlanContext) -> bool:
    """Whether the output has the config and the tokenizer, as files or inside the weights file."""
    return bool(context.output and (context.output.is_folder or runtime_for(context).embeds_side_files))


def copies_side_files(context: PlanContext) -> bool:
    """Whether they are written as files. A runtime that embeds them copies only those beside a file of its own."""
    runtime = runtime_for(context)
    is_embedding = runtime.embeds_side_files and runtime is not runtime_of(context.source.index.format)
    return bool(context.output and context.output.is_folder and not is_embedding)


def _ensure_one_component(models: Sequence[Model]) -> None:
    # An adapter among them may yet be merged.
    if len(components := [model for model in models if model.stem != ADAPTER_STEM] or models) > 1:
        folders = listed([model.folder or "." for model in components])
        raise UnsupportedError(
            f"the folder has {counted(len(components), 'component')}, which one file can't hold: {folders}",
            "Convert it to a folder, or convert one component's own file.",
        )


class RestoreLayout(Transform):
    """A model folder gets transformers' names and config. A single file keeps the names that the source has."""

    needs_output = True
    remarks_on_files = True

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        return [part for model in models for part in self._restored(model, context)]

    def _restored(self, model: Model, context: PlanContext) -> Sequence[Model]:
        runtime = runtime_of_model(model)
        if not runtime.embeds_side_files:
            # Even on the way to the same runtime, the steps that follow need transformers' names.
            return runtime.restore(model, context) if takes_side_files(context) else [model]
        is_leaving = context.output and context.output.is_folder and runtime is not runtime_for(context)
        return runtime.restore(model, context) if is_leaving else [model]


@dataclass(frozen=True, eq=False)
class LayOut(Transform):
    """This runs after renaming, because it needs transformers' names, and before any cast, because norms stay F32."""

    needs_output = True
    remarks_on_files = True

    text_only: bool = flag("For GGUF and MLX: write no vision or audio part.")

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        runtime = runtime_for(context)
        models = runtime.joined(models)
        if context.publishes and context.output and not context.output.is_folder:
            _ensure_one_component(models)
        return [part for model in models for part in runtime.lay_out(model, context, text_only=self.text_only)]

    def review(self, outcome: Outcome) -> Iterable[Remark]:
        for name in {model.layout.runtime for model in outcome.models if model.layout}:
            runtime_named(name).review(outcome)
        return ()


class EncodeBlocks(Keeping):
    """Makes the blocks that a mix or --cast has chosen."""

    needs_output = True

    def apply(self, model: Model, context: PlanContext) -> Model:
        return runtime_for(context).encode(model, DTypeConverter(self.on_overflow), context)

    def review(self, outcome: Outcome) -> Iterable[Remark]:
        if any(each.block_type and each.marks.scheme for model in outcome.models for each in model.tensors.values()):
            from weightcast.transforms.quantization.scheme import refuse_unfit

            refuse_unfit(outcome)
        return ()
