"""The search for scales and its mixes, beside ggml and llama-quantize."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import weightcast
from support import GOLDEN, ggml
from support.gguf_blocks import distributions, hard_weights
from support.imatrix_files import figures_for, legacy_bytes
from support.nodes import Leaves, run
from support.routed_models import LATENT
from support.tiny_models import check_mixes, error, llama_cpp_logits, logits, tiny_model
from weightcast import DType
from weightcast.formats.dtypes.blocks import DECODABLE, SEARCHED
from weightcast.formats.ops.quantization.importance import UNKNOWN, Importance
from weightcast.formats.ops.quantization.search import samples
from weightcast.formats.ops.quantization.search.nodes import Weights, searched_blocks
from weightcast.formats.ops.quantization.search.recipes import BLOCKS

SHAPES = {name: each.reshape(-1, 1024) for name, each in distributions(1 << 15).items()}
every_type = pytest.mark.parametrize("block_type", DECODABLE, ids=str)


def restored(weights, block_type, figures=None):
    """As ggml decodes our blocks."""
    leaves = Leaves()
    importance = UNKNOWN if figures is None else Importance(leaves.values(figures))
    node = searched_blocks(Weights(leaves.values(weights), DType.F32, weights.shape, importance), block_type)
    return ggml.decode(run(node)[0], block_type).reshape(weights.shape)


@every_type
def test_ggml_decodes_the_values_that_the_search_chose(block_type):
    weights = hard_weights().reshape(-1, 256)
    np.testing.assert_array_equal(restored(weights, block_type), samples.restored(weights, BLOCKS[block_type]))


@every_type
@pytest.mark.parametrize("spread", [0.3, 2])
@pytest.mark.parametrize("shape", ["normal", "heavy tails", "outliers", "uniform", "sparse", "positive"])
def test_the_weighted_error_is_at_most_a_hundredth_more_than_ggmls(block_type, shape, spread):
    weights, figures = SHAPES[shape], np.random.RandomState(0).lognormal(0, spread, 1024).astype(np.float32)
    theirs = ggml.decode(ggml.encode(weights, block_type, figures), block_type).reshape(weights.shape)
    errors = [(np.square(each - weights) * figures).sum() for each in (restored(weights, block_type, figures), theirs)]
    assert errors[0] <= 1.01 * errors[1]


@pytest.mark.parametrize("block_type", SEARCHED, ids=str)
@pytest.mark.parametrize("shape", ["normal", "heavy tails"])
def test_without_importance_the_error_is_about_that_of_ggml_or_less(block_type, shape):
    weights = SHAPES[shape]
    theirs = ggml.decode(ggml.encode(weights, block_type), block_type).reshape(weights.shape)
    assert np.linalg.norm(restored(weights, block_type) - weights) <= 1.01 * np.linalg.norm(theirs - weights)


NEW_MIXES = "q2_k q3_k_s q3_k_m q3_k_l iq4_nl iq4_xs mxfp4_moe"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 16, "head_dim": 8}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 2}
MIX_CASES = {
    "wide": ("llama", WIDE, NEW_MIXES),
    "shared values": ("llama", WIDE | {"num_key_value_heads": 1, "num_hidden_layers": 2}, "q2_k iq4_nl iq4_xs"),
    "narrow and tied": ("qwen3", {"num_hidden_layers": 8, "tie_word_embeddings": True, "head_dim": 32}, NEW_MIXES),
    "eight experts": ("mixtral", WIDE | EXPERTS | {"head_dim": 64}, NEW_MIXES),
    "80 layers": ("llama", {"num_hidden_layers": 80}, "q2_k q3_k_s q3_k_m iq4_nl"),
    "fused": ("phi3", {"num_hidden_layers": 8}, "q2_k q3_k_m q3_k_l iq4_xs"),
    "latent": ("deepseek_v3", LATENT | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}, "q2_k q3_k_m iq4_xs"),
}


@pytest.mark.parametrize("case", MIX_CASES)
def test_each_new_mix_picks_the_types_of_llama_quantize(case, tmp_path):
    model_type, changes, mixes = MIX_CASES[case]
    files = check_mixes(model := tiny_model(model_type, changes), tmp_path, mixes)
    for mix in mixes.split() if case == "eight experts" else ():
        errors = [error(found, logits(model, tokens)) for tokens, found in map(llama_cpp_logits, files[mix])]
        assert errors[0] < 2 * errors[1], mix


def test_an_importance_matrix_changes_the_types_as_it_does_in_llama_quantize(tmp_path):
    def make_imatrix(source):
        (path := tmp_path / "imatrix.dat").write_bytes(legacy_bytes(figures_for(source)))
        return path

    model = tiny_model("llama", {"num_hidden_layers": 9, "intermediate_size": 256})
    check_mixes(model, tmp_path, "q4_0 q4_1 q5_0 q4_k_s q4_k_m q2_k q3_k_m iq4_nl iq4_xs", make_imatrix)


PROGRAM = """
import hashlib, numpy as np
from weightcast.formats.ops.quantization.search import groups, recipes
random, total = np.random.RandomState(0), hashlib.sha256()
values, figures = random.standard_t(3, 1 << 14).astype("f4"), random.lognormal(0, 2, (1, 512)).astype("f4")
for recipe in recipes.BLOCKS.values():
    for is_guess in (False, True):
        found = groups.search(values, recipe, groups.Columns(figures, is_guess))
        total.update(b"".join(each.tobytes() for each in found))
print(total.hexdigest())
"""


def digest(**settings):
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, check=True).stdout


def test_a_plain_cpu_with_no_folder_for_the_cache_gives_the_same_bytes():
    # No folder can be made within a file, and numba is told to look nowhere else.
    no_cache = {"NUMBA_CACHE_DIR": str(GOLDEN / "README.md/cache")}
    no_cache["NUMBA_CACHE_LOCATOR_CLASSES"] = "UserProvidedCacheLocator"
    assert digest(NUMBA_CPU_NAME="generic", **no_cache) == digest()


def test_an_upgrade_that_leaves_the_kernels_file_alone_runs_no_stale_kernel(tmp_path):
    package = shutil.copytree(weightcast.__path__[0], tmp_path / "weightcast")
    before = digest(PYTHONPATH=str(tmp_path))
    lanes = package / "formats/ops/quantization/search/lanes.py"
    assert list(lanes.parent.glob("__pycache__/*.nbi"))
    lanes.write_text(lanes.read_text().replace('"rint"', '"floor"'))
    assert digest(PYTHONPATH=str(tmp_path)) != before
