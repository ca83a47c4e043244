"""Expressions of descriptors through the public interface, and faults in tensors that are joined."""

import io
from contextlib import nullcontext

import numpy as np
import pytest

import weightcast
from support import contents, described, flip_bit, normal
from support import torch_files as pt
from support.language_models import MIXTRAL, arrays_in, save_language_model, types_in, weights
from support.manual import meta_script, save_meta_ranks
from support.remedies import flags_in, refusal, succeed, tensor_in
from weightcast import CastOverflowError, DamagedError, OptionError, UnsupportedError, concatenate, split, stack

A, B = normal(6, 4), normal(6, 4, seed=1)
LARGE = np.float32([[1, 1e6], [2, 3]])
EXPERT = "model.layers.1.block_sparse_moe.experts.7.w3.weight"


@pytest.fixture
def first(tmp_path):
    arrays = {"a": A, "large": LARGE, "ids": np.arange(24).reshape(6, 4)}
    with weightcast.open(pt.save(tmp_path / "a.pt", pt.tensors(arrays))) as reader:
        yield reader


@pytest.fixture
def second(tmp_path):
    with weightcast.open(pt.save(tmp_path / "b.pt", pt.tensors({"b": B})), rename={"b": "renamed"}) as reader:
        yield reader


def damage(path, array):
    flip_bit(path, path.read_bytes().index(array.tobytes()) + array.nbytes - 1)


@pytest.mark.parametrize("closed_early", [[], [0], [1], [1, 0]])
def test_a_join_of_two_readers_is_written_whichever_is_closed_first(tmp_path, first, second, closed_early):
    with weightcast.create(tmp_path / "out.safetensors") as writer:
        writer.add_tensor("joined", concatenate([first.fetch("a"), second.fetch("renamed")], 1).T[::-2])
        writer.add_tensor("own", second.fetch("renamed")[1:])
        for number in closed_early:
            (first, second)[number].close()
    expected = {"joined": np.concatenate([A, B], 1).T[::-2], "own": B[1:]}
    assert contents(tmp_path / "out.safetensors") == described(expected)


def test_a_reader_reads_and_writes_expressions(first, second):
    a, b = first.fetch("a"), second.fetch("renamed")
    for tensor, expected in [(a.T[1:], A.T[1:]), (a.T.reshape(2, -1), A.T.reshape(2, -1)), (stack([b, a]), [B, A])]:
        np.testing.assert_array_equal(array := first.read_tensor(tensor), expected, strict=True)
        assert not array.flags.writeable
        first.write_tensor(tensor, output := io.BytesIO())
        assert output.getvalue() == np.asarray(expected).tobytes()


def test_an_expression_of_a_closed_or_another_reader_is_refused(first, second):
    joined = stack([first.fetch("a"), second.fetch("renamed")])
    with pytest.raises(OptionError, match="another reader"):
        second.read_tensor(first.fetch("a").T)
    second.close()
    with pytest.raises(OptionError, match="no open reader"):
        first.read_tensor(joined)


def test_damage_beside_a_slice_is_refused(tmp_path):
    damage(path := pt.save(tmp_path / "in.pt", pt.tensors({"a": A})), A)
    with weightcast.open(path) as reader:
        writer = weightcast.create(tmp_path / "out.zt")
        writer.add_tensor("row", reader.fetch("a")[0])
        with pytest.raises(DamagedError, match="checksum mismatch"):
            writer.close()
    assert not (tmp_path / "out.zt").exists()


@pytest.mark.parametrize("is_closed_early", [False, True])
@pytest.mark.parametrize(("policy", "result"), [("error", None), ("saturate", 65504), ("ieee", np.inf)])
def test_overflow_in_astype_follows_the_writers_policy(tmp_path, first, is_closed_early, policy, result):
    writer = weightcast.create(tmp_path / "out.zt", on_overflow=policy)
    writer.add_tensor("w", stack([first.fetch("large").astype("f16")] * 2)[1].T)
    if is_closed_early:
        first.close()
    with nullcontext() if result else pytest.raises(CastOverflowError, match=r"1 value would overflow F16\n.*astype"):
        writer.close()
    if result:
        assert writer.report.overflowed == 1
        assert arrays_in(tmp_path / "out.zt")["w"].tolist() == [[1, 2], [result, 3]]


def test_a_reader_refuses_overflow_only_in_what_is_taken(first):
    halves = first.fetch("large").astype(np.float16)
    assert first.read_tensor(halves[1]).tolist() == [2, 3]
    with pytest.raises(CastOverflowError, match="1 value would overflow"):
        first.read_tensor(halves[0])
    with pytest.raises(CastOverflowError, match="1 value would overflow"):
        first.write_tensor(halves[0], io.BytesIO())


@pytest.mark.parametrize(
    ("expression", "error", "words"),
    [
        (lambda a, ids: a[[0, 1]], UnsupportedError, "not by a list"),
        (lambda a, ids: a[A > 0], UnsupportedError, "not by a ndarray"),
        (lambda a, ids: a[True], UnsupportedError, "not by a bool"),
        (lambda a, ids: a[6], IndexError, "index 6 is out of range for axis 0"),
        (lambda a, ids: a[0, 0, 0], IndexError, "too many indices"),
        (lambda a, ids: a[..., ...], IndexError, "one ellipsis"),
        (lambda a, ids: a[::0], OptionError, "step that is not 0"),
        (lambda a, ids: a.reshape(5, -1), OptionError, "can't be reshaped"),
        (lambda a, ids: a.reshape(-1, -1), OptionError, "can't be reshaped"),
        (lambda a, ids: a.reshape(6.0, 4), OptionError, "whole number"),
        (lambda a, ids: a.transpose(0, 0), OptionError, "each axis"),
        (lambda a, ids: a.swapaxes(0, -3), OptionError, "axis -3 is out of range"),
        (lambda a, ids: ids.astype("f32"), UnsupportedError, "only floats"),
        (lambda a, ids: split(a, 4), OptionError, "4 equal parts"),
        (lambda a, ids: stack([]), OptionError, "no tensors"),
        (lambda a, ids: stack([a, A]), OptionError, "not a ndarray"),
        (lambda a, ids: stack([a, a.T]), OptionError, "one shape"),
        (lambda a, ids: concatenate([a, a.T]), OptionError, "Only axis 0 may differ"),
        (lambda a, ids: concatenate([a, ids]), UnsupportedError, "it is I64"),
    ],
)
def test_what_cannot_be_done_is_refused(first, expression, error, words):
    with pytest.raises(error, match=words):
        expression(first.fetch("a"), first.fetch("ids"))


def test_blocks_are_rearranged_as_they_are_stored(tmp_path):
    with weightcast.create(tmp_path / "in.gguf", cast={"*": "q8_0"}) as writer:
        writer.add_tensor("w", normal(4, 6, 64))
    with weightcast.open(tmp_path / "in.gguf") as reader, weightcast.create(tmp_path / "out.gguf") as writer:
        tensor, array = reader.fetch("w"), reader["w"]
        writer.add_tensor("blocks", stack([tensor[3], tensor[1]]).swapaxes(0, 1)[::-1, :, 32:])
        writer.add_tensor("numbers", tensor.astype("f32").T)
        [blocks_read] = tensor.astype("f16")[2].values.inputs
        assert blocks_read.size == tensor.nbytes // 4
        for parting in (lambda: tensor.T, lambda: tensor[..., 1:33], lambda: tensor.reshape(-1, 16)):
            with pytest.raises(UnsupportedError, match="32 together"):
                parting()
    assert types_in(tmp_path / "out.gguf") == {"blocks": "Q8_0", "numbers": "F32"}
    expected = {"blocks": array[[3, 1]].swapaxes(0, 1)[::-1, :, 32:], "numbers": array.T}
    assert described(arrays_in(tmp_path / "out.gguf")) == described(expected)


@pytest.mark.parametrize(("ranks", "embedding_axis"), [(1, 0), (2, 0), (2, 1)])
def test_the_manuals_script_joins_metas_ranks(tmp_path, ranks, embedding_axis):
    source = save_meta_ranks(tmp_path / "meta", weights(), ranks, embedding_axis)
    meta_script()(source, tmp_path / "llama", save_language_model(tmp_path / "base"))
    assert contents(tmp_path / "llama") == described(weights())


def test_the_refusal_of_metas_ranks_leads_to_the_script(tmp_path):
    source = save_meta_ranks(tmp_path / "meta", weights(), 2, 0) / "consolidated.00.pth"
    assert "Meta's ranks as a transformers folder" in refusal("convert", source, tmp_path / "out.zt")


@pytest.mark.parametrize(
    ("value", "options"),
    [(1e6, ["--dtype", "f16"]), (np.nan, ["--quantize", "q8_0"]), (np.inf, ["--cast", "*experts*=q4_0"])],
)
def test_a_bad_value_in_a_stack_names_its_expert_and_that_can_be_kept(tmp_path, value, options):
    arrays = weights(**MIXTRAL)
    arrays[EXPERT][3, 5] = value
    command = "convert", save_language_model(tmp_path / "in", arrays, **MIXTRAL), tmp_path / "out.gguf", *options
    message = refusal(*command)
    assert tensor_in(message) == EXPERT
    assert "experts.0." not in message
    assert "warning" not in succeed(*command, *flags_in(message, "--keep"))
    assert types_in(tmp_path / "out.gguf")["blk.1.ffn_up_exps.weight"] == "BF16"


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_a_stack_follows_the_first_rule_that_matches_any_of_its_experts(tmp_path, kind):
    source, output = save_language_model(tmp_path / "in", **MIXTRAL), tmp_path / "out.gguf"
    assert "warning" not in succeed("convert", source, output, "--cast", f"{EXPERT}={kind}", "--cast", "*.w3.*=f16")
    assert [types_in(output)[f"blk.{layer}.ffn_up_exps.weight"] for layer in (0, 1)] == ["F16", kind]


@pytest.mark.parametrize("options", [[], ["--quantize", "q8_0"]])
def test_damage_in_a_stack_names_its_expert(tmp_path, options):
    source = save_language_model(tmp_path / "in", **MIXTRAL)
    (source / "model.safetensors").unlink()
    arrays = weights(**MIXTRAL)
    damage(pt.save(source / "pytorch_model.bin", pt.tensors(arrays)), arrays[EXPERT])
    assert tensor_in(refusal("convert", source, tmp_path / "out.gguf", *options)) == EXPERT
