"""A family says which tensors a model must have for its config, what each of them is, and what else files call it.

Names and shapes are those of the files that the model's makers publish. Everything else is derived from them: the
whole-model check, each tensor's role, and by reversible rules the layout for each runtime.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from weightcast.families.rules import Rule
from weightcast.families.settings import Settings
from weightcast.formats.core.roles import Kind, Role
from weightcast.formats.core.tensor import Tensor
from weightcast.models.config import CONFIG_NAME, Config

# In a name, this stands for the number of each routed expert.
EXPERT = "{expert}"
# Two purposes in `ignored`: tensors that every loader makes for itself, and heads that guess several tokens ahead.
COMPUTED, SPECULATIVE = "computed", "speculative decoding"
# The purpose of a family's `unused` tensors.
UNUSED = "unused"

# The modules of known/, each with its model types. A conversion imports only the one that it needs.
_MODULES = {
    "llama": ("llama", "mistral", "mixtral"),
    "qwen": ("qwen2", "qwen3", "qwen3_moe"),
    "qwen3_5": ("qwen3_5_text", "qwen3_5", "qwen3_5_moe_text", "qwen3_5_moe"),
    "qwen3_next": ("qwen3_next",),
    "qwen4": ("qwen4_exp_text", "qwen4_exp", "qwen4_moe_text", "qwen4_moe"),
    "qwen_vl": ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
    "deepseek": ("deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25"),
    "glm": ("glm4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
    "minimax": ("minimax_m2",),
    "llama4": ("llama4_text", "llama4"),
    "mistral4": ("mistral4",),
    "gpt_oss": ("gpt_oss",),
    "gemma": ("gemma2", "gemma3_text", "gemma3"),
    "mistral3": ("ministral3", "mistral3"),
    "smolvlm": ("idefics3", "smolvlm"),
    "granite": ("granite", "granitemoe", "granitemoehybrid"),
    "lfm2": ("lfm2", "lfm2_moe"),
    "lfm3": ("lfm3",),
    "nemotron_h": ("nemotron_h",),
    "falcon_h1": ("falcon_h1",),
    "kimi_linear": ("kimi_linear",),
    "gemma3n": ("gemma3n_text", "gemma3n"),
    "gemma4": ("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified"),
    "smollm3": ("smollm3",),
    "olmo": ("olmo2", "olmo3"),
    "cohere": ("cohere2",),
    "seed_oss": ("seed_oss",),
    "apertus": ("apertus",),
    "phi": ("phi3",),
    "gpt2": ("gpt2",),
    "bert": ("bert", "roberta", "xlm-roberta", "camembert"),
    "modernbert": ("modernbert",),
}
_registered: dict[str, "Family"] = {}

_Layout = TypeVar("_Layout")


class Spec(NamedTuple):
    """A tensor that must exist. With EXPERT in its name it is one for each expert, and the first axis counts those."""

    name: str
    shape: tuple[int, ...]
    role: Role


class Folding(NamedTuple):
    """What `folds.py` must be told of a layer, to find where scales can move without changing the model's function."""

    # Each norm whose output goes into matrices and nowhere else, with all the modules that read it.
    norms: Mapping[str, Sequence[str]] = {}
    # What such a norm adds to its weights.
    norm_offset: float = 0.0
    # Whether attention's values reach its last matrix with no norm or activation on the way, and in this layer only.
    has_plain_values: bool = True
    # The modules whose matrices must not be scaled, such as those with a clamp or with their inputs first.
    untouched: tuple[str, ...] = ()


class Family(NamedTuple):
    """One model type of transformers."""

    model_type: str
    # transformers' class. A GGUF file never comes back as a family without one.
    model_class: str | None
    # The tensors of the layer with this number, without `layer_prefix` and that number.
    layer: Callable[["Fields", int], Iterable[Spec]]
    # The tensors outside the layers. A head is among them even where it is tied.
    outer: Callable[["Fields"], Iterable[Spec]]
    # The defaults of transformers' config class, and how it works out each field that may be null.
    defaults: Mapping[str, Any]
    fallbacks: Mapping[str, Callable[["Fields"], Any]] = {}
    # Other spellings of fields.
    aliases: Mapping[str, str] = {}
    # The sub-config that describes the language model, in a model with several parts.
    section: str | None = None
    # Where that sub-config may name any family, the function that makes this family of that one, and that one's type.
    around: Callable[["Family"], "Family"] | None = None
    wrapped_type: str | None = None
    # Turns the other layouts of the whole config into the usual one.
    usual_config: Callable[[Config], Config] = lambda config: config
    layer_prefix: str = "model.layers."
    layers_field: str = "num_hidden_layers"
    # Regular expressions that turn other spellings of names into those above. Each is applied in turn.
    spellings: Mapping[str, str] = {}
    # Patterns of the tensors that a model may also have, each with COMPUTED or else a word for what they serve.
    ignored: Mapping[str, str] = {}
    # The tensors that some files have in the layer with this number, though by its config the model never uses them.
    unused: Callable[["Fields", int], Iterable[Spec]] = lambda config, number: ()
    # Where speculative heads are stored as further layers, a tensor that only those have.
    speculative_mark: str | None = None
    # From the tensors of a layer as transformers 5 holds them in memory, and training saves them, to those above.
    in_memory: Callable[["Fields"], Iterable[Rule]] = lambda config: ()
    # Turns tensors that only their shapes tell from the usual ones into those. They already have their usual names.
    usual_tensors: Callable[[dict[str, Tensor], "Fields"], dict[str, Tensor]] = lambda tensors, config: tensors
    # Whether its makers publish the layout of `in_memory` too, so that a folder keeps it.
    publishes_stacks: bool = False
    # Where vLLM can't load what transformers saves, these turn the tensors, and then their names, into the published.
    published_tensors: Callable[[dict[str, Tensor], "Fields"], dict[str, Tensor]] = lambda tensors, config: tensors
    published_spellings: Mapping[str, str] = {}
    # The fields of its makers' configs that vLLM needs, and that transformers works out or takes for granted.
    published_fields: Callable[["Fields"], Mapping[str, Any]] = lambda config: {}
    # Whether its makers publish the stacks of experts in MXFP4, as `X_blocks` and `X_scales`.
    publishes_mxfp4: bool = False
    # The endings of further classes that have its layers under the same names, such as ForMaskedLM.
    tasks: Sequence[str] = ()
    # A class in `auto_map` that computes what transformers' own does.
    adopted_code: str | None = None
    # Without this, --tune folds nothing.
    folding: Folding | None = None
    # One record for each runtime that lays the model out differently, such as llama.cpp's `Architecture`.
    layouts: Sequence[object] = ()

    @property
    def language_type(self) -> str:
        return self.wrapped_type or self.model_type

    def layout(self, kind: type[_Layout]) -> _Layout | None:
        return next((each for each in self.layouts if isinstance(each, kind)), None)

    def usual_name(self, name: str) -> str:
        for pattern, replacement in self.spellings.items():
            name = re.sub(pattern, replacement, name)
        return name

    def speculative_layers(self, names: Iterable[str]) -> tuple[str, ...]:
        """The prefixes of the layers among these tensors that are speculative heads."""
        mark = self.speculative_mark
        return tuple(name.removesuffix(mark) for name in names if name.endswith(f".{mark}")) if mark else ()

    def why_ignored(self, name: str) -> str | None:
        return next((purpose for pattern, purpose in self.ignored.items() if re.search(pattern, name)), None)


class Block(NamedTuple):
    """The tensors of one layer, or some of those outside the layers, whose `number` is None."""

    number: int | None
    prefix: str
    specs: Sequence[Spec]


class Fields(Settings):
    """The config of a family's language model as transformers reads it, so with the defaults of its class."""

    def __init__(self, config: Config, family: Family) -> None:
        config = self.whole = family.usual_config(config)
        if family.section is not None:
            # A config with several parts has a few of the language model's settings at its top.
            endings = ("_token_id", "tie_word_embeddings", "architectures")
            shared = {name: each for name, each in config.items() if name.endswith(endings)}
            config = {**Settings(config, CONFIG_NAME).section(family.section), **shared}
        super().__init__({family.aliases.get(name, name): value for name, value in config.items()}, CONFIG_NAME)
        self.config = config
        self.family = family

    def get(self, name: str, default: Any = None) -> Any:
        name = self.family.aliases.get(name, name)
        value = super().get(name, self.family.defaults.get(name, default))
        return self.family.fallbacks[name](self) if value is None and name in self.family.fallbacks else value

    def counts(self, *names: str) -> list[int]:
        return [self.count(name) for name in names]

    def per_layer(self, name: str, *, is_lenient: bool = False) -> list[Any] | None:
        """A list with an entry for each layer. A lenient one may have further entries, or be empty if it is unset."""
        entries = self.get(name)
        if entries is None or (is_lenient and not entries):
            return None
        layers = self.count(self.family.layers_field)
        if not isinstance(entries, list) or len(entries) < layers or (len(entries) > layers and not is_lenient):
            raise self.invalid(name, "a list with an entry for each layer")
        return entries[:layers]

    @property
    def is_tied(self) -> bool:
        """Whether the embedding serves as the head too."""
        return bool(self.get("tie_word_embeddings"))

    def blocks(self) -> Iterator[Block]:
        """In the order in which the model uses them. They come singly, since a damaged config may claim any number."""
        family, outer = self.family, list(self.family.outer(self))
        inputs = [spec for spec in outer if spec.role.kind in (Kind.EMBEDDING, Kind.POSITIONS)]
        yield Block(None, "", inputs)
        for number in range(self.count(family.layers_field)):
            yield Block(number, f"{family.layer_prefix}{number}.", list(family.layer(self, number)))
        yield Block(None, "", [spec for spec in outer if spec not in inputs])

    def unused_blocks(self) -> Iterator[Block]:
        family = self.family
        for number in range(self.count(family.layers_field)):
            yield Block(number, f"{family.layer_prefix}{number}.", list(family.unused(self, number)))

    def unused_among(self, names: Collection[str]) -> set[str]:
        """Both are usual names. A damaged config may claim any number of layers, but each real one has a tensor."""
        blocks = islice(self.unused_blocks(), len(names))
        return {block.prefix + spec.name for block in blocks for spec in block.specs}.intersection(names)


def register(family: Family) -> None:
    """Make a family known to this process. It takes the place of any other for its model type."""
    _registered[family.model_type] = family


def registered_types() -> list[str]:
    return list(_registered)


def model_types() -> list[str]:
    return sorted({*_registered, *(name for names in _MODULES.values() for name in names)})


def family_named(model_type: object) -> Family | None:
    if isinstance(model_type, str) and model_type in _registered:
        return _registered[model_type]
    for module in (module for module, names in _MODULES.items() if model_type in names):
        families: Sequence[Family] = import_module(f"weightcast.families.known.{module}").FAMILIES
        return next(each for each in families if each.model_type == model_type)
    return None


def family_of(config: Config | None) -> Family | None:
    family = family_named(config.get("model_type")) if config else None
    section = config.get(family.section or "") if config and family else None
    if not (family and family.around and isinstance(section, dict) and "model_type" in section):
        return family
    inner = family_named(section["model_type"])
    return family.around(inner) if inner and inner.section is None else None
