"""The delta encoding, against a decoder that was written from its specification."""

import struct
import sys
import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import weightcast
from support import GOLDEN, delta_reference, normal, random_bits
from support.delta_files import assembled, chained, delta_of, parsed, stepped, tensor_of, values_of, with_frame, written
from support.nodes import Leaves, NodeContract, run
from weightcast import DType, Tensor
from weightcast.formats.dtypes.blocks import TYPES, BlockType
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.registry import parsing
from weightcast.formats.streaming.cursor import Work
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.ztensor import delta
from weightcast.formats.ztensor.delta_file import Base

BF16 = ml_dtypes.bfloat16
MIB = 1 << 20
UNCHANGED, PLAIN, DENSE, SPARSE = b"", b"\0", b"\1", b"\2"
KINDS = [*DType, *(kind for kind in TYPES.values() if isinstance(kind, BlockType))]


def forms(file, size):
    [(_, frames)] = delta_reference.stored_frames(file, {"w": size})
    return [stored[:1] for stored, _, _ in frames]


def rebuilt(old, *files, **tuning):
    return run(chained(values_of(old.tobytes()), files), **tuning)[0]


def read_range(values, start, size):
    values.open(ReadPass(), in_order=False, cut=1).fill(out := memoryview(bytearray(size)), start, Work())
    return bytes(out)


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


@pytest.fixture(scope="module")
def large():
    """Frames that are sparse, unchanged, dense and, in the short last one, plain."""
    old = normal(3 * MIB // 2 + 1001, dtype=BF16)
    first, second, third, rest = np.split(old, [MIB // 2, MIB, 3 * MIB // 2])
    new = np.concatenate([stepped(first, 0.01), second, stepped(third, 0.9), np.ones_like(rest)])
    return old, new, delta_of(new, old)


@pytest.mark.parametrize("kind", KINDS, ids=repr)
def test_any_bits_of_any_type_come_back_in_each_form(kind):
    dtype, blocks = (None, kind) if isinstance(kind, BlockType) else (kind, None)
    shape, size = ((4, kind.values), 4 * kind.nbytes) if blocks else ((400,), kind.nbytes(400))
    old = random_bits((size,), np.uint8)
    scattered = np.where(np.arange(size) % 41, old, random_bits((size,), np.uint8, seed=1))
    for new in (old, stepped(old, 0.02), scattered, stepped(old, 1), np.zeros_like(old)):
        tensor = Tensor("w", dtype, shape, (), values_of(new), block_type=blocks)
        file = written([tensor], {"w": old})
        [found] = parsed(file).tensors
        assert (found.dtype, found.block_type, found.shape) == (dtype, blocks, shape)
        assert rebuilt(old, file) == new.tobytes()
        assert delta_reference.decode(file, {"w": old.tobytes()}, {"w": size}) == {"w": new.tobytes()}


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, BF16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("padding", [0, 2000])
def test_each_special_value_can_become_each_other(dtype, padding):
    bits = 8 * np.dtype(dtype).itemsize
    sign, infinity = 1 << bits - 1, int(np.array(np.inf, dtype).view(f"u{bits // 8}"))
    specials = [each | high for each in (0, 1, infinity - 1, infinity, infinity + 1, sign - 1) for high in (0, sign)]
    pairs = np.meshgrid(*[np.array(specials, f"u{bits // 8}")] * 2)
    old, new = (np.concatenate([each.ravel().view(dtype), normal(padding, dtype=dtype)]) for each in pairs)
    file = delta_of(new, old)
    assert rebuilt(old, file) == new.tobytes()
    assert delta_reference.decode(file, {"w": old.tobytes()}, {"w": old.nbytes})["w"] == new.tobytes()


@pytest.mark.parametrize("step", [(1 << 32) - 1, 1 << 32, 1 << 63])
def test_a_step_at_the_limit_of_the_sparse_form(step):
    old = np.ones(64)
    new = old.copy()
    new.view(np.uint64)[7] += np.uint64(step)
    file = delta_of(new, old)
    assert (forms(file, old.nbytes) == [SPARSE]) == (step < 1 << 32)
    assert rebuilt(old, file) == new.tobytes()


def test_each_frame_takes_its_own_form(large):
    old, _, file = large
    assert forms(file, old.nbytes) == [SPARSE, UNCHANGED, DENSE, PLAIN]


def test_the_specification_covers_several_frames():
    old = normal(MIB // 8 + 50, dtype=np.float64)
    new = stepped(old, 0.05)
    assert delta_reference.decode(delta_of(new, old), {"w": old.tobytes()}, {"w": old.nbytes})["w"] == new.tobytes()


@pytest.mark.parametrize(("threads", "chunk_bytes"), [(1, 1000), (3, 700_001), (2, 8 * MIB)])
def test_threads_and_chunks_change_neither_the_file_nor_the_values(large, threads, chunk_bytes):
    old, new, file = large
    assert delta_of(new, old, threads=threads, chunk_bytes=chunk_bytes) == file
    assert rebuilt(old, file, threads=threads, chunk_bytes=chunk_bytes, frame=300_007) == new.tobytes()


def test_a_step_of_training_takes_less_than_a_byte_for_each_change():
    masters = normal(MIB) * np.float32(0.1)
    old, new = masters.astype(BF16), (masters + normal(MIB, seed=1) * np.float32(1e-6)).astype(BF16)
    assert len(delta_reference.split(delta_of(new, old))[1]) < np.count_nonzero(old != new)


def test_views_and_casts_of_a_delta_are_those_of_its_values(large):
    old, new, file = large
    tensor = replace(parsed(file).tensors[0], values=chained(values_of(old.tobytes()), [file]))
    for take in (
        lambda w: w[MIB // 2 - 5 : MIB + 5],
        lambda w: w[:1_500_000].reshape(1000, -1).T[::7],
        lambda w: w[::-1].astype(np.float32),
    ):
        assert run(take(tensor).values, threads=2)[0] == take(new).tobytes()


def test_a_range_reads_only_its_own_frames(large):
    class Counting(MemorySource):
        count = 0

        def read(self, offset, size):
            self.count += size
            return super().read(offset, size)

    old, new, file = large
    values = delta.bound(parsing.parse(source := Counting(file, "")).tensors[0].values, values_of(old.tobytes()), "")
    assert read_range(values, 10, 100) == new.tobytes()[10:110]
    assert source.count < len(file) // 10


def assortment():
    """The tensors of the frozen file, with their bases, from arithmetic that gives the same bits everywhere."""
    old = (np.arange(-1500, 1500) ** 3 / 3e9).astype(BF16)[np.arange(3000) * 7 % 3000]
    counts = np.arange(3000, dtype=np.uint16)
    bases = {"same": old, "sparse": old, "dense": old, "plain": old, "before": counts, "scalar": np.float32(1)}
    arrays = {
        "same": old,
        "sparse": np.where(counts % 13, old, (old.view(np.uint16) ^ counts % 5 + 1).view(BF16)),
        "dense": (old.view(np.uint16) ^ counts % 3).view(BF16),
        "plain": np.ones_like(old),
        "renamed": counts + (counts % 100 == 0),
        "new": np.arange(6, dtype=np.float32).reshape(2, 3),
        "scalar": np.array(2, np.float32),
        "empty": np.zeros((0, 3), np.float32),
    }
    return arrays, {name: array.tobytes() for name, array in bases.items()} | {"empty": b""}


def assorted_file():
    arrays, bases = assortment()
    tensors = [tensor_of(array, name) for name, array in arrays.items()]
    tensors.append(replace(tensors[1], name="tie", tied_to="sparse", attributes={"unit": "m"}))
    return written(tensors, bases | {"renamed": Base("before", values_of(bases["before"]))})


@pytest.mark.parametrize("is_frozen", [False, True])
def test_new_renamed_tied_scalar_and_empty_tensors(is_frozen):
    file = (GOLDEN / "frozen/ztensor-delta.zt").read_bytes() if is_frozen else assorted_file()
    arrays, bases = assortment()
    expected = {name: array.tobytes() for name, array in arrays.items()} | {"tie": arrays["sparse"].tobytes()}
    tensors = {tensor.name: tensor for tensor in parsed(file).tensors}
    values = {
        name: delta.bound(each.values, values_of(bases.get(each.values.links[0].base_name, b"")), "base")
        for name, each in tensors.items()
    }
    assert {name: run(each)[0] for name, each in values.items()} == expected
    assert delta_reference.decode(file, bases, {name: len(data) for name, data in expected.items()}) == expected
    assert [each.shape for each in tensors.values()][:-1] == [array.shape for array in arrays.values()]
    assert (tensors["tie"].values, tensors["tie"].attributes) == (tensors["sparse"].values, {"unit": "m"})


def test_a_delta_may_have_no_tensors():
    assert parsed(written([], {})).format == "ztensor-delta"


def test_without_its_base_only_a_new_tensor_can_be_read():
    new = normal(10)
    assert run(parsed(delta_of(new, None)).tensors[0].values)[0] == new.tobytes()
    with pytest.raises(weightcast.OptionError, match="difference from another checkpoint"):
        run(parsed(delta_of(new, new)).tensors[0].values)


class TestTheNode(NodeContract):
    @pytest.fixture(params=[(500, [0.05]), (500, [0.1, 0, 1, 0.02, 0.2]), (0, [0])], ids=["one", "chain", "empty"])
    def case(self, request):
        count, shares = request.param
        steps = [normal(count, dtype=BF16)]
        for seed, share in enumerate(shares):
            steps.append(stepped(steps[-1], share, seed))
        files = list(map(delta_of, steps[1:], steps))
        return lambda leaves: (chained(leaves.values(steps[0]), files), steps[-1])

    def test_it_declares_its_size_and_its_storages(self, case):
        values, expected = case(leaves := Leaves())
        assert (values.size, values.refusal()) == (expected.nbytes, None)
        assert set(values.find_storages()) == {*leaves.storages.values(), *(link.storage for link in values.links)}


def run_of_training(length, count=2000):
    """Small values cross exponents and zero. Some steps change nothing, go back, or change everything."""
    masters = normal(count) * np.float32(0.1)
    steps = [masters.astype(BF16)]
    for number in range(1, length + 1):
        masters = masters + normal(count, seed=number) * np.float32(
            1e-2 if number % 17 == 0 else 3e-5 / (1 + number % 3)
        )
        steps.append({5: steps[-1], 7: steps[max(0, number - 3)]}.get(number % 10, masters.astype(BF16)))
    return steps, list(map(delta_of, steps[1:], steps))


def test_every_length_of_a_chain_rebuilds_exactly():
    steps, files = run_of_training(40)
    for length in range(1, 41):
        assert rebuilt(steps[0], *files[:length]) == steps[length].tobytes()


def test_a_chain_may_begin_with_a_tensor_that_has_no_base():
    steps, files = run_of_training(3)
    assert rebuilt(normal(1), delta_of(steps[0], None), *files) == steps[-1].tobytes()


def test_a_chain_is_longer_than_the_stack_is_deep():
    steps, files = run_of_training(2)
    there_and_back = [files[0], delta_of(steps[0], steps[1])] * (sys.getrecursionlimit() // 2)
    assert rebuilt(steps[0], *there_and_back[:1000], *files) == steps[-1].tobytes()


def test_a_long_chain_takes_no_more_memory_and_hashes_no_more_values(large, monkeypatch):
    old = large[0][: MIB // 2]
    new, hashed, peaks = stepped(old, 0.01), [], []
    there_and_back = [delta_of(new, old), delta_of(old, new)]
    monkeypatch.setattr(delta, "xxh3_64_intdigest", lambda data: hashed.append(len(data)) or xxh3_64_intdigest(data))
    for repeats in (2, 25):
        values = chained(values_of(old.tobytes()), there_and_back * repeats)
        tracemalloc.start()
        run(values)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + MIB // 4
    assert hashed.count(MIB) == 2 + 2


@pytest.mark.parametrize("frame", range(4))
def test_a_wrong_base_is_blamed_in_whichever_frame_is_read(large, frame):
    old, _, file = large
    values = chained(values_of(flipped(old.tobytes(), frame * MIB + 1000)), [file])
    for read in (run, lambda values: read_range(values, frame * MIB, 2)):
        with pytest.raises(weightcast.DamagedError, match="not those that the delta delta-0 was made from") as caught:
            read(values)
        assert caught.value.path == "base"


@pytest.mark.parametrize("order", [(0, 2), (1, 0), (0, 0)])
def test_links_that_do_not_follow_each_other_are_refused_from_their_headers(order):
    steps, files = run_of_training(3)
    with pytest.raises(weightcast.DamagedError, match="not those that the delta delta-1 was made from"):
        chained(values_of(steps[0].tobytes()), [files[number] for number in order])


def test_a_base_of_another_size_is_refused():
    with pytest.raises(weightcast.DamagedError, match="not those that the delta"):
        chained(values_of(bytes(8)), [delta_of(normal(3), normal(3))])


@pytest.mark.parametrize("damaged", range(3))
def test_damage_to_any_byte_of_a_link_is_blamed_on_that_link_and_names_the_tensor(damaged):
    steps = [normal(60, dtype=BF16)]
    for seed, share in enumerate((0.2, 1, 0.1)):
        steps.append(stepped(steps[-1], share, seed))
    files = list(map(delta_of, steps[1:], steps))
    blamed, length = [], len(delta_reference.split(files[damaged])[1])
    for offset in range(4096, 4096 + length):
        try:
            found = rebuilt(steps[0], *files[:damaged], flipped(files[damaged], offset), *files[damaged + 1 :])
        except weightcast.DamagedError as error:
            blamed.append((error.path, error.tensor))
        else:
            assert found == steps[-1].tobytes()
    assert set(blamed) == {(f"delta-{damaged}", "t")}


def test_verify_finds_damage_without_the_base(tmp_path, large):
    (path := tmp_path / "delta.zt").write_bytes(large[2])
    assert weightcast.verify(path).tensor_count == 1
    path.write_bytes(flipped(large[2], 5000))
    with pytest.raises(weightcast.DamagedError, match="checksum mismatch"):
        weightcast.verify(path)


def sparse(ceiling=0, count=1, long_count=0, unary=b"\3", low=b""):
    """By default, one step up at position 0."""
    return struct.pack("<BHIIxI", 2, ceiling, count, long_count, len(unary)) + unary + low


@pytest.mark.parametrize(
    "stored",
    [
        b"\3",
        b"\2",
        b"\1short",
        sparse(ceiling=256),
        sparse(count=0, unary=b""),
        sparse(count=(1 << 32) - 1),
        sparse(long_count=2),
        sparse(unary=b"\xff" * 500_000),
        sparse(unary=b"\6"),
        sparse(unary=bytes(8) + b"\3"),
        sparse(unary=b"\1" + bytes(8) + b"\1"),
        sparse(ceiling=200, unary=b"\1\0\1"),
        sparse(low=b"\0"),
    ],
    ids=range(13),
)
def test_a_frame_that_breaks_a_rule_is_refused(stored):
    old = np.ones(8, BF16)
    new = (old.view(np.uint16) + (np.arange(8) == 0)).view(BF16)
    assert rebuilt(old, with_frame(sparse(), old, new)) == new.tobytes()
    with pytest.raises(weightcast.DamagedError, match="malformed"):
        rebuilt(old, with_frame(stored, old, new))


ENTRY = {"name": "w", "type": "U8", "shape": [1], "length": 20, "digest": 0}


@pytest.mark.parametrize(
    ("index", "kind", "cause"),
    [
        ({}, weightcast.DamagedError, "not an array"),
        ([ENTRY | {"length": 21}], weightcast.DamagedError, "don't add up"),
        ([ENTRY | {"shape": [1 << 30]}], weightcast.DamagedError, "can't hold"),
        ([ENTRY | {"shape": [1 << 50]}], weightcast.UnsupportedError, "over the limit"),
        ([ENTRY | {"type": "F3"}], weightcast.UnsupportedError, "is unknown"),
        ([ENTRY | {"type": "gguf.Q8_0"}], weightcast.DamagedError, "not whole Q8_0 blocks"),
        ([ENTRY | {"name": ""}], weightcast.DamagedError, "name is not allowed"),
        ([ENTRY, {"name": "w", "tied_to": "w"}], weightcast.DamagedError, "a name twice"),
        ([ENTRY, {"name": "v", "tied_to": "v"}], weightcast.DamagedError, "not stored"),
    ],
)
def test_an_index_that_breaks_a_rule_is_refused(index, kind, cause):
    with pytest.raises(kind, match=cause):
        parsed(assembled(index, bytes(20)))
