"""Estimates the KL divergence that each type would cause in each matrix, from the errors in a sample of its rows.

Only the four basic operations are used, in a fixed order, so that every CPU makes the same choice.
"""

import re
from collections.abc import Iterable
from math import fsum, isfinite

import numpy as np

from weightcast.formats.ops.quantization.search.samples import weighted_error
from weightcast.transforms.sizing.allocation import Offer
from weightcast.transforms.sizing.menu import Candidate
from weightcast.transforms.sizing.samples import Floats, Rows, Sample

_ROLES = {
    "attn_q|q_proj": 0.044,
    "attn_k|k_proj": 0.086,
    "attn_v|v_proj": 0.034,
    "attn_output|o_proj": 0.023,
    "token_embd|embed_tokens": 1.0,
}


class Judge:
    def __init__(self, tensors: object) -> None:
        pass

    def offers(self, sample: Sample, candidates: Iterable[Candidate]) -> list[Offer]:
        name = sample.tensor.name
        is_guess = not sample.tensor.marks.importance or sample.tensor.marks.importance.is_guess
        judges = [
            np.ones(part.weights.shape[1], np.float32) if part.importance is None else part.importance
            for part in sample.parts
        ]
        signal = fsum(map(_signal, sample.parts, judges))
        scale = next((each for pattern, each in _ROLES.items() if re.search(pattern, name)), 0.067)

        def damage(candidate: Candidate) -> float:
            if candidate.recipe is None:
                return scale * candidate.noise
            error = fsum(
                weighted_error(part.weights, candidate.recipe, part.importance, is_guess, judge)
                for part, judge in zip(sample.parts, judges, strict=True)
            )
            return scale * (error / signal if signal and isfinite(error) else 1)

        return [Offer(each.nbytes, damage(each), each.name) for each in candidates]


def _signal(part: Rows, judge: Floats) -> float:
    return float((np.square(part.weights, dtype=np.float64).sum(axis=0) * judge).sum())
