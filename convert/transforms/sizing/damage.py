"""Estimates the KL divergence that each type would cause in each matrix, from the errors in a sample of its rows.

With a sensitivity from `calibrate`, that is half the sum of each squared error times its sensitivity. Without one, it
is the mean square of the noise in the matrix's output, as a part of that of the output, times a figure for its role.
There are no powers, logarithms or matrix products here, since CPUs differ in their last bits.
"""

import re
from collections.abc import Iterable, Sequence
from math import fsum, isfinite

import numpy as np

from weightcast.formats.core.tensor import Tensor
from weightcast.formats.ops.quantization.search.samples import weighted_error
from weightcast.transforms.sizing.allocation import Offer
from weightcast.transforms.sizing.menu import Candidate
from weightcast.transforms.sizing.samples import Floats, Rows, Sample

# The divergence for noise as strong as the output. These are round figures from the gradients of several models.
_HEAD, _LOOKUP = 16.0, 2.0
# This one is for a matrix in every layer together, so each has less in a deeper model.
_IN_ALL_LAYERS = 1.5
# How many of those a matrix counts for, by the end of its module's name in GGUF or MLX. Any other counts once. A stack
# of experts counts as the one matrix that it replaces, since each expert serves only its share of the tokens.
_FEED_FORWARD = re.compile(r"(ffn_(gate|up|down)(_exps|_shexp)?|(gate|up|down)_proj|fc[12]|c_fc|mlp\.c_proj|\bw[123])$")
_COUNTS = (
    (re.compile(r"(ffn_gate_up(_exps)?|gate_up_proj|input_linear)$"), 4),
    (re.compile(r"(qkv(_proj)?|query_key_value|c_attn|ssm_in|in_proj(_qkvz)?)$"), 3),
    # The keys and values of all heads pass through these, and a mixer's state remembers its errors.
    (re.compile(r"(kv_a_mqa|kv_a_proj_with_mqa|ssm_\w+|(mamba|mixer|linear_attn|conv)\.\w+)$"), 2),
    (_FEED_FORWARD, 2),
)
# All later layers build on the first, and nothing but a norm lies between the last network and the head.
_FIRST_LAYER, _LAST_NETWORK = 2.5, 6.0
_HEADS = re.compile(r"^output$|(^|\.)(lm_head|embed_out)$")
_LOOKUPS = re.compile(r"(token_embd|embed_tokens(_per_layer)?|wte|embed_in|embeddings)$")
_DOWN = re.compile(r"(ffn_down\w*|down_proj|fc2|mlp\.c_proj|\bw2)$")
_LAYER = re.compile(r"\.([0-9]{1,9})\.")

# A few tokens have massive activations in so many columns of some networks, and all attention depends on those.
_MASSIVE_COLUMNS, _MASSIVE_FACTOR = 4, 4.0
# Damage grows faster than noise once that is no longer small. At this noise, which is Q3_K's, it is twice as much.
_HARSH_NOISE = 0.02


class Judge:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        modules = [_module(tensor) for tensor in tensors]
        self._layers = 1 + max((int(found[1]) for found in map(_LAYER.search, modules) if found), default=0)
        self._is_tied = not any(map(_HEADS.search, modules))

    def offers(self, sample: Sample, candidates: Iterable[Candidate]) -> list[Offer]:
        known = sample.tensor.marks.importance
        is_guess = not known or known.is_guess
        figures, worth = _by_gradients(sample) or self._by_role(sample, is_guess)
        signal = _signal(sample.parts, figures)

        def noise_of(candidate: Candidate) -> float:
            if (recipe := candidate.recipe) is None:
                return candidate.noise
            pairs = zip(sample.parts, figures, strict=True)
            error = fsum(weighted_error(part.weights, recipe, part.importance, is_guess, own) for part, own in pairs)
            # A type that can't hold the weights is as bad as losing them all.
            return error / (signal or 1) if isfinite(error) else 1

        noises = ((each, noise_of(each)) for each in candidates)
        return [Offer(each.nbytes, worth * noise * (1 + noise / _HARSH_NOISE), each.name) for each, noise in noises]

    def _by_role(self, sample: Sample, is_guess: bool) -> tuple[list[Floats], float]:
        """The figures by which each part's columns count, and the divergence for noise as strong as the output."""
        module, width = _module(sample.tensor), sample.tensor.shape[-1]
        figures = [np.ones(width, np.float32) if each.importance is None else each.importance for each in sample.parts]
        if _HEADS.search(module) or _LOOKUPS.search(module):
            is_head = _HEADS.search(module) or (self._is_tied and "per_layer" not in module)
            return figures, (_HEAD if is_head else _LOOKUP) / _distinct_share(sample.parts[0].weights)
        worth = _IN_ALL_LAYERS / self._layers * next((count for names, count in _COUNTS if names.search(module)), 1)
        layer = int(found[1]) if (found := _LAYER.search(module)) else None
        if layer == 0:
            worth *= _FIRST_LAYER
        elif layer == self._layers - 1 and _FEED_FORWARD.search(module):
            worth *= _LAST_NETWORK
        if not is_guess and _DOWN.search(module):
            # The search gets such columns right, which must not hide what it does to the others.
            capped = list(map(_without_massive, sample.parts, figures))
            if any(new is not old for new, old in zip(capped, figures, strict=True)):
                return capped, worth * _MASSIVE_FACTOR
        return figures, worth


def _module(tensor: Tensor) -> str:
    return tensor.name.removesuffix(".weight")


def _by_gradients(sample: Sample) -> tuple[list[Floats], float] | None:
    """As `Judge._by_role`. The sampled rows stand for all rows, and the sampled experts for all experts."""
    figures = [part.sensitivity for part in sample.parts if part.sensitivity is not None]
    sampled = fsum(
        len(part.weights) * own.sum(dtype=np.float64) for part, own in zip(sample.parts, figures, strict=False)
    )
    if not sampled:
        return None
    return figures, _signal(sample.parts, figures) * sample.total_sensitivity * sample.tensor.shape[-2] / sampled / 2


def _signal(parts: Sequence[Rows], figures: Sequence[Floats]) -> float:
    squares = (np.square(part.weights, dtype=np.float64).sum(axis=0) for part in parts)
    return fsum((each * own).sum() for each, own in zip(squares, figures, strict=True))


def _distinct_share(rows: Floats) -> float:
    """What all the rows of a vocabulary have in common tells no token from another, yet it makes rounding coarser."""
    share = rows.var(axis=0, dtype=np.float64).sum() / (np.square(rows, dtype=np.float64).mean(axis=0).sum() or 1)
    return max(float(share), 0.1)


def _without_massive(part: Rows, importance: Floats) -> Floats:
    """Caps a few columns, if they have half of the input or make half of the output."""
    squares = np.square(part.weights, dtype=np.float64).sum(axis=0)
    capped = importance
    for shares in (importance.astype(np.float64), importance * squares):
        ranked = np.sort(shares)
        # In a narrow matrix, so few columns may have half by chance.
        is_massive = len(ranked) >= 32 * _MASSIVE_COLUMNS and 2 * ranked[-_MASSIVE_COLUMNS:].sum() > ranked.sum()
        if is_massive and (cap := ranked[-_MASSIVE_COLUMNS - 1]):
            capped = np.minimum(capped, importance * cap / np.maximum(shares, cap)).astype(np.float32)
    return capped
