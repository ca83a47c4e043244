"""Turns a LoRA adapter of peft into the file that llama.cpp's --lora takes.

Such a file names the tensors of the base's GGUF file, so each update goes through the rule that made its tensor.
llama.cpp multiplies all updates by one alpha, divided by each one's own rank.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from weightcast.families.factors import NotLowRankError, Product, stacked, through_rule
from weightcast.families.family import EXPERT, Fields
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.tensor import Tensor, origin_of, renamed
from weightcast.formats.gguf.metadata import ARCHITECTURE_KEY, F32
from weightcast.formats.ops.merging.checks import Spoiled
from weightcast.models.config import CONFIG_NAME, config_in
from weightcast.models.file_names import MODULES_NAME
from weightcast.models.model import Model, RuntimeLayout
from weightcast.places.base import Place
from weightcast.runtimes.llama_cpp.catalog import family_for
from weightcast.runtimes.llama_cpp.embedders.sentence_modules import read_modules
from weightcast.runtimes.llama_cpp.embedders.to_gguf import CLASSIFIER
from weightcast.runtimes.llama_cpp.layout import EMBEDDING, HEAD, LLAMA_CPP, layout_of, placed_rules
from weightcast.transforms.adapters.keys import is_factor, unprefixed
from weightcast.transforms.adapters.unmerged_updates import merging_remedy, names_of, unmerged_updates
from weightcast.transforms.adapters.weights import finite
from weightcast.transforms.base import Outcome, PlanContext

# llama.cpp loads an update for any tensor, but applies it only where its graph asks for one. It does for these.
_ADAPTABLE = re.compile(
    r"token_embd|output|attn_(q|k|v|qkv|output|gate)|ffn_(gate|up|down|gate_inp)(_exps|_shexp)?"
    r"|ssm_(in|out|alpha|beta|ba)|shortconv\.(in|out)_proj"
    r"|ffn_gate_up_exps|inp_gate|proj|laurel_[lr]|altup_(predict|correct)_coef"
)


def adapter_for_llama_cpp(model: Model, base: Place, context: PlanContext) -> Model:
    config = config_in(base.child(CONFIG_NAME))
    if config is None:
        raise UnsupportedError(
            f"it has no {CONFIG_NAME}, and only that tells how llama.cpp lays out the adapter's base",
            "Name the folder of the model that the adapter was trained on in --files-from.",
            path=base.path,
        )
    fields = Fields(config, family_for(config))
    architecture = layout_of(fields.family).name
    model = _without_unused_heads(model, fields, context)
    _warn_of_other_pooling(model, base, context)
    given = unmerged_updates(replace(model, config=config), base, fields, context)
    products = dict(_laid_out(given, fields, merging_remedy(base, context)))
    # With the commonest strength as alpha, most factors keep their bytes, and usually all do.
    [(alpha, _)] = Counter(each.scale * each.rank for each in products.values()).most_common(1)
    factors = [
        factor for name, each in products.items() for factor in _factors(name, each.with_scale(alpha / each.rank))
    ]
    metadata = {
        ARCHITECTURE_KEY: architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": F32(alpha),
    }
    # The file has no tokenizer, so neither folder's has been taken.
    context.remarks.withdraw("own-files-preferred")
    context.note(
        "layout-changed",
        f"Made an adapter for {counted(len(products), 'tensor')} of llama.cpp's {architecture}. Pass it to --lora, "
        "beside the base's own GGUF file.",
    )
    return replace(
        model,
        tensors={factor.name: factor for factor in factors},
        metadata=metadata | {key: value for key, value in model.metadata.items() if key not in metadata},
        layout=RuntimeLayout(LLAMA_CPP, architecture),
    )


def refuse_spoiled_factors(outcome: Outcome) -> None:
    for tensor in outcome.found(Spoiled):
        remedy = "Training may have diverged. Take an earlier checkpoint."
        raise DamagedError("it holds a NaN or an infinity", remedy, tensor=origin_of(tensor).name)


def _without_unused_heads(model: Model, config: Fields, context: PlanContext) -> Model:
    """An embedder never runs BERT's pooler, although an adapter of all linear layers has an update for it."""
    architecture = layout_of(config.family)
    if not architecture.is_encoder or CLASSIFIER in str(config.get("architectures")):
        return model
    usual = {key: config.family.usual_name(unprefixed(key)) for key in model.tensors if is_factor(key)}
    if unused := [key for key, name in usual.items() if re.match(architecture.readout.spare, name)]:
        context.remarks.left_out += unused
        context.note("tensors-left-out", f"Left out the updates of unused heads: {listed(unused, 2)}.", tensors=unused)
    return replace(model, tensors={key: tensor for key, tensor in model.tensors.items() if key not in unused})


def _warn_of_other_pooling(model: Model, base: Place, context: PlanContext) -> None:
    if MODULES_NAME not in (files := model.readable_files()):
        return
    theirs = {path: base.child(path) for path in base.files()}
    pooling = read_modules(files).pooling
    if pooling and pooling != (read_modules(theirs).pooling if MODULES_NAME in theirs else "mean"):
        text = f"The run pools by {quoted(pooling)}, and the base does not. Set that with llama.cpp's --pooling."
        context.warn("adapter-files-left-out", text, files=[MODULES_NAME])


def _laid_out(given: Mapping[str, Product], config: Fields, remedy: str) -> Iterator[tuple[str, Product]]:
    for block, rule, specs, names in placed_rules(config):
        found = [[given.get(name) for name in names_of(block, spec)] for spec in specs]
        if not (first := next((each for products in found for each in products if each), None)):
            continue
        key = origin_of(first.right).name
        if cause := next(filter(None, (_why_not_applied(name, config) for name in names)), None):
            raise UnsupportedError(cause, remedy, tensor=key)
        taken = [stacked(each) if EXPERT in spec.name else each[0] for spec, each in zip(specs, found, strict=True)]
        try:
            made = through_rule(rule, [spec.shape for spec in specs], taken)
        except NotLowRankError:
            cause = f"llama.cpp's {quoted(names[0])} is made from this layer in a way that two factors can't follow"
            raise UnsupportedError(cause, remedy, tensor=key) from None
        yield from ((name, product) for name, product in zip(names, made, strict=True) if product)


def _why_not_applied(name: str, config: Fields) -> str | None:
    architecture, module = layout_of(config.family), re.sub(r"^blk\.\d+\.|\.weight$", "", name)
    if config.is_tied and not architecture.is_encoder and name in (EMBEDDING, HEAD):
        return "it adapts one side of the tie of the embedding and the head, which are one tensor to llama.cpp"
    if not _ADAPTABLE.fullmatch(module) or module in architecture.ignores_adapters_on:
        return f"llama.cpp would load an update of {architecture.name}'s {quoted(name)}, and then fail to apply it"
    return None


def _factors(name: str, product: Product) -> tuple[Tensor, Tensor]:
    """An embedding is looked up by row, so its `lora_a` is the factor with a row for each token."""
    a, b = (product.left, product.right.T) if name == EMBEDDING else (product.right, product.left)
    return renamed(finite(a), f"{name}.lora_a"), renamed(finite(b), f"{name}.lora_b")
