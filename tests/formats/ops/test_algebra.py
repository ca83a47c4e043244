"""The algebra of lazy tensors, against numpy."""

import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from support import LABELS
from support.nodes import STORED_AS, Collecting, Leaves, run
from weightcast import DType
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.core.algebra import concatenate, split, stack
from weightcast.formats.ops.cast import Losses, from_big_endian
from weightcast.formats.streaming.read_pass import Scratch

FLOATS = (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)


class Expressions:
    """Makes random pairs of a lazy tensor and the array that numpy gives for the same expression."""

    def __init__(self, seed, leaves):
        self.choices = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.leaves = leaves

    def leaf(self, shape, dtype):
        array = self.numbers.standard_normal(shape).astype(dtype)
        return self.leaves.tensor(array), array

    def expression(self, steps):
        shape = [self.choices.choice((1, 2, 3, 4, 6, 8)) for _ in range(self.choices.randint(1, 4))]
        pair = self.leaf(shape, self.choices.choice(FLOATS))
        for _ in range(self.choices.randint(1, 6)):
            pair = getattr(self, self.choices.choice(steps))(*pair)
            assert pair[0].shape == pair[1].shape
        return pair

    def axis(self, rank):
        return self.choices.randrange(-rank, rank)

    def index(self, tensor, array):
        key = [self.one_index(count) for count in array.shape]
        start = self.choices.randint(0, len(key))
        key[start : start + self.choices.randint(0, 2)] = [...]
        if self.choices.random() < 0.3:
            key.insert(self.choices.randint(0, len(key)), None)
        return tensor[tuple(key)], array[tuple(key)]

    def one_index(self, count):
        if count and self.choices.random() < 0.15:
            return self.choices.randrange(-count, count)
        start = self.choices.choice((None, None, 1, -count - 2, count // 3))
        stop = self.choices.choice((None, None, -1, count + 2, count // 2 + 1))
        step = self.choices.choice((None, None, None, 2, 3, -1, -2))
        return slice(stop, start, step) if step and step < 0 else slice(start, stop, step)

    def reshape(self, tensor, array):
        shape, rest = [], array.size
        for _ in range(self.choices.randint(0, 3)):
            shape.append(self.choices.choice([count for count in range(1, 9) if rest % count == 0]))
            rest //= shape[-1]
        shape.insert(self.choices.randint(0, len(shape)), -1)
        return tensor.reshape(*shape), array.reshape(*shape)

    def transpose(self, tensor, array):
        axes = self.choices.sample(range(-array.ndim, 0), array.ndim)
        return (tensor.T, array.T) if self.choices.random() < 0.3 else (tensor.transpose(axes), array.transpose(axes))

    def swapaxes(self, tensor, array):
        if not array.ndim:
            return tensor, array
        axes = self.axis(array.ndim), self.axis(array.ndim)
        return tensor.swapaxes(*axes), array.swapaxes(*axes)

    def astype(self, tensor, array):
        # ml_dtypes rounds twice on the way from F64 to BF16.
        dtype = self.choices.choice(FLOATS[:3] if array.dtype == np.float64 else FLOATS)
        return tensor.astype(dtype), array.astype(dtype)

    def split(self, tensor, array):
        if not array.ndim:
            return tensor, array
        axis = self.axis(array.ndim)
        cuts = self.choices.choice(([1], [2, -1], 2 - array.shape[axis] % 2))
        return self.choices.choice(list(zip(split(tensor, cuts, axis), np.split(array, cuts, axis), strict=True)))

    def concatenate(self, tensor, array):
        if not array.ndim:
            return concatenate([tensor, tensor], None), np.concatenate([array, array], None)
        axis, shape = self.axis(array.ndim), list(array.shape)
        shape[axis] = self.choices.randint(0, 4)
        pairs = [(tensor, array), self.leaf(shape, array.dtype), (tensor, array)]
        tensors, arrays = zip(*self.choices.sample(pairs, self.choices.randint(1, 3)), strict=True)
        return concatenate(tensors, axis), np.concatenate(arrays, axis)

    def stack(self, tensor, array):
        axis = self.axis(array.ndim + 1)
        other, other_array = self.leaf(array.shape, array.dtype)
        return stack([other, tensor], axis), np.stack([other_array, array], axis)


VIEWS = ("index", "transpose", "swapaxes", "split")
STEPS = (*VIEWS, "index", "reshape", "reshape", "astype", "concatenate", "stack")


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("stored_as", STORED_AS)
def test_random_expressions_give_what_numpy_gives(stored_as):
    for seed in range(400):
        tensor, array = Expressions(seed, Leaves(stored_as)).expression(STEPS)
        assert tensor.dtype == LABELS[array.dtype], seed
        data, _ = run(tensor.values, chunk_bytes=(1 << 20, 200, 56)[seed % 3], threads=1 + seed % 2)
        assert data == array.tobytes(), seed
        assert all(storage.verified for storage in tensor.values.find_storages()), seed


def read(tensors):
    """The bytes, the findings, and whether anything was spilled."""
    consumer, scratch = Collecting(), Scratch()
    findings = Pipeline.of().run([replace(each, name=str(at)) for at, each in enumerate(tensors)], consumer, scratch)
    has_spilled = bool(scratch.offsets)
    scratch.close()
    return bytes(consumer.data), findings, has_spilled


def test_no_view_of_a_view_is_spilled():
    for seed in range(400):
        tensor, array = Expressions(seed, Leaves()).expression((*VIEWS, "astype"))
        data, _, has_spilled = read([tensor])
        assert (data, has_spilled) == (array.tobytes(), False), seed


@pytest.mark.parametrize("heads", [1, 3])
def test_the_rows_of_heads_are_permuted_even_as_they_are_inflated(heads):
    tensor, array = Expressions(0, Leaves("deflated")).leaf((heads * 8, 5), np.float32)
    permuted = [each.reshape(heads, 2, 4, 5).swapaxes(1, 2) for each in (tensor, array)]
    data, _, has_spilled = read(permuted[:1])
    assert (data, has_spilled) == (permuted[1].tobytes(), False)


def test_a_big_endian_matrix_is_transposed_without_a_spill():
    tensor, array = Expressions(0, Leaves()).leaf((6, 5), np.float32)
    data, _, has_spilled = read([replace(tensor, values=from_big_endian(tensor.values, DType.F32)).T])
    assert (data, has_spilled) == (array.byteswap().T.tobytes(), False)


def test_an_expert_of_a_cast_stack_reads_only_itself():
    experts = [Expressions(seed, Leaves()).leaf((4, 5), np.float32)[0] for seed in range(3)]
    assert stack(experts).astype("f16")[1].T.values.find_storages() == experts[1].values.find_storages()


@pytest.mark.parametrize("is_cut_before_the_cast", [True, False])
def test_the_slices_of_a_cast_report_each_overflow_once(is_cut_before_the_cast):
    halves = Leaves().tensor(np.full((5, 6), 1e6, np.float32)).astype("f16")
    # These rows begin in the middle of the joined ones, so they can't be handed to the parts.
    whole = halves if is_cut_before_the_cast else concatenate([halves[:, :2], halves[:, 2:]], 1).reshape(2, 15)
    findings = read(list(whole))[1]
    assert sum(each.overflowed for each in findings.of_kind(Losses).values()) == 30


def test_a_result_keeps_its_name_attributes_rounding_and_origins():
    stored, array = Expressions(0, Leaves()).leaf((2, 3), ml_dtypes.bfloat16)
    first = replace(stored, name="first", attributes={"a": 1})
    merged = replace(replace(stored, name="second").astype("f32"), rounds_to=DType.BF16)
    result = split(stack([first, merged]).T.reshape(3, -1), 3)[1]
    assert (result.name, result.attributes, result.dtype, result.rounds_to) == ("first", {"a": 1}, "F32", "BF16")
    assert [origin.name for origin in result.origins] == ["first", "second"]
    assert read([result])[0] == np.stack([array, array]).T[1].astype("f4").tobytes()
