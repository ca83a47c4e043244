"""In some architectures a runtime and transformers give a few norms different epsilons."""

from weightcast.families.family import Fields
from weightcast.runtimes.llama_cpp.keys import computes_otherwise

# Up to here, the difference is less than the rounding of BF16.
LARGEST_EPSILON = 1e-5


def ensure_small_epsilon(fields: Fields, instead: str) -> None:
    """`instead` says what llama.cpp does."""
    if fields.real("rms_norm_eps") > LARGEST_EPSILON:
        raise computes_otherwise(fields, "rms_norm_eps", instead)
