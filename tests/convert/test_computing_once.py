"""How often a weight is read, and so computed, when it is quantized, and how much waits in scratch meanwhile."""

import io
import itertools
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

import weightcast
from support import normal, quantizing
from support.adapters import save_adapter
from support.clusters import Inline, files_of
from support.gpt_oss import EXPERTS, GPT_OSS, decoded, published
from support.imatrix_files import figures_for, save_imatrix
from support.language_models import HIDDEN, save_language_model
from support.nodes import Collecting, Leaves
from support.tiny_wan import INNER, save_wan, wan_weights
from weightcast import DType, Tensor
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.io.local_file import FileSource, ScratchFile
from weightcast.formats.ops.passthrough import Spilled
from weightcast.formats.ops.quantization import quantize
from weightcast.formats.ops.quantization.grid import Grid, Method
from weightcast.formats.streaming import rooms
from weightcast.formats.streaming.read_pass import Scratch

ARRAYS = quantizing.llama(blocks=2)
MATRICES = [name for name in ARRAYS if name.endswith("_proj.weight")]
# Several workers are then in each matrix, and later tensors are opened while they are.
TUNING = {"threads": 4, "chunk_bytes": 16 << 10}
# How often a plain stored weight is read. Its codes are never kept, so it is read for each part that precedes them.
PLAIN_READS = {"fp8_dynamic": 2, "fp8_block": 2, "fp8_deepseek": 2, "w8a8": 2, "mxfp4a16": 1, "nvfp4a16": 3}


@pytest.fixture
def times_read(monkeypatch):
    """Gives the distinct numbers of times that some tensors of a file have been read, and starts counting anew."""
    reads, read_into, read = [], FileSource.read_into, FileSource.read

    def counting(source, out, offset):
        reads.append((source.path, offset, offset + len(out)))
        read_into(source, out, offset)

    def counting_bytes(source, offset, size):
        reads.append((source.path, offset, offset + size))
        return read(source, offset, size)

    def count(path, names=MATRICES):
        made, times = [each[1:] for each in reads if each[0] == str(path)], set()
        with weightcast.open(path) as checkpoint:
            for tensor in (each for each in checkpoint if each.name in names):
                (storage,) = tensor.values.find_storages()
                low, high = storage.find_offset(), storage.find_offset() + storage.stored_size
                times.add(sum(max(0, min(stop, high) - max(start, low)) for start, stop in made) / (high - low))
        reads.clear()
        return times

    monkeypatch.setattr(FileSource, "read_into", counting)
    monkeypatch.setattr(FileSource, "read", counting_bytes)
    return count


@pytest.fixture
def source(tmp_path):
    return quantizing.save_model(tmp_path / "source", ARRAYS)


@pytest.fixture
def weights(source):
    return source / "model.safetensors"


@pytest.fixture
def adapter(tmp_path):
    return adapter_for(tmp_path / "adapter", {name: ARRAYS[name] for name in MATRICES})


def adapter_for(folder, matrices, use_dora=False):
    factors = {}
    for seed, (name, matrix) in enumerate(matrices.items()):
        module, (rows, columns) = name.removesuffix(".weight"), matrix.shape
        factors[f"{module}.lora_A.weight"] = normal(2, columns, seed=seed)
        factors[f"{module}.lora_B.weight"] = normal(rows, 2, seed=seed)
        if use_dora:
            factors[f"{module}.lora_magnitude_vector"] = normal(rows, seed=seed)
    return save_adapter(folder, factors, r=2, use_dora=use_dora)


def errors_in(report):
    return {each.name: each.relative_error for each in report.tensors}


@pytest.mark.parametrize("scheme", quantizing.SCHEMES)
def test_a_merge_is_computed_once(scheme, source, weights, adapter, times_read, tmp_path):
    together = weightcast.convert(source, tmp_path / "together", adapter=adapter, quantize=scheme, **TUNING)
    assert times_read(weights) == {1}
    weightcast.convert(source, tmp_path / "merged", adapter=adapter)
    apart = weightcast.convert(tmp_path / "merged", tmp_path / "apart", quantize=scheme)
    assert quantizing.tensors_in(tmp_path / "together") == quantizing.tensors_in(tmp_path / "apart")
    assert errors_in(together) == errors_in(apart)


def test_blocks_of_very_wide_rows_are_computed_once(source, weights, adapter, times_read, tmp_path, monkeypatch):
    monkeypatch.setattr("weightcast.formats.ops.quantization.wide_blocks._MOST_BAND_BYTES", 0)
    weightcast.convert(source, tmp_path / "out", adapter=adapter, quantize="fp8_block", **TUNING)
    assert times_read(weights) == {1}


@pytest.mark.parametrize("scheme", ["nvfp4a16", "fp8_dynamic"])
@pytest.mark.parametrize("is_delta", [False, True])
def test_a_compressed_weight_or_a_delta_is_decoded_once(scheme, is_delta, source, weights, times_read, tmp_path):
    changed = {name: array * array.dtype.type(1.01) for name, array in ARRAYS.items()}
    base = quantizing.save_model(tmp_path / "base", changed) / "model.safetensors" if is_delta else None
    weightcast.convert(weights, packed := source / "model.zt", delta_from=base, compress=None if base else "zstd")
    weights.unlink()
    times_read(base or packed)
    weightcast.convert(source, tmp_path / "out", base=base, quantize=scheme, **TUNING)
    assert times_read(base or packed) == {1}


@pytest.mark.parametrize("scheme", quantizing.SCHEMES)
def test_a_plain_weight_is_read_again_rather_than_kept(scheme, source, weights, times_read, tmp_path):
    weightcast.convert(source, tmp_path / "out", quantize=scheme, **TUNING)
    assert times_read(weights) == {PLAIN_READS.get(scheme, 1)}


@pytest.mark.parametrize("kind", ["dora", "average", "cast", "dequantize"])
def test_any_costly_input_is_computed_once(kind, source, times_read, tmp_path):
    if kind == "cast":
        source, options = quantizing.save_model(tmp_path / "wide", quantizing.llama("f4", blocks=2)), {"dtype": "bf16"}
    elif kind == "dora":
        options = {"adapter": adapter_for(tmp_path / "dora", {name: ARRAYS[name] for name in MATRICES}, use_dora=True)}
    elif kind == "average":
        options = {"average": quantizing.save_model(tmp_path / "other", ARRAYS)}
    else:
        weightcast.convert(source, source := tmp_path / "fp8", quantize="fp8_block")
        options = {"dequantize": True}
    weightcast.convert(source, tmp_path / "out", quantize="nvfp4a16", **options, **TUNING)
    assert times_read(source / "model.safetensors") == {1}


@pytest.mark.parametrize(
    "options",
    [
        *({"quantize": scheme, "runtime": "mlx"} for scheme in ("4bit", "6bit", "mxfp4")),
        {"quantize": "4bit", "runtime": "mlx", "imatrix": True},
        *({"quantize": scheme, "imatrix": True} for scheme in ("nvfp4a16", "w8a8")),
    ],
    ids=str,
)
def test_mlx_and_searched_schemes_compute_once(options, times_read, tmp_path):
    source, other = (save_language_model(tmp_path / name) for name in ("source", "other"))
    if "imatrix" in options:
        pytest.importorskip("numba")
        options = options | {"imatrix": save_imatrix(tmp_path / "imatrix.gguf", figures_for(source))}
    weightcast.convert(source, tmp_path / "out", average=other, **options, **TUNING)
    assert times_read(source / "model.safetensors") == {1}


@pytest.mark.parametrize("runtime", ["transformers", "mlx"])
def test_a_merge_into_mxfp4_experts_is_rounded_once(runtime, monkeypatch, tmp_path):
    source = save_language_model(tmp_path / "source", published(), **GPT_OSS, dtype="float32")
    factors = {f"{EXPERTS}.lora_A.weight": normal(3, HIDDEN), f"{EXPERTS}.lora_B.weight": normal(2 * HIDDEN, 3)}
    settings = {"r": 1, "target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj"]}
    adapter = save_adapter(tmp_path / "adapter", factors, **settings)
    rounded, quantize_into = Counter(), quantize.quantize_into

    def counting(out, data, grid, part, *more):
        rounded[part] += len(data) // grid.dtype.itemsize
        return quantize_into(out, data, grid, part, *more)

    monkeypatch.setattr(quantize, "quantize_into", counting)
    weightcast.convert(source, tmp_path / "out", adapter=adapter, runtime=runtime, threads=1)
    assert list(rounded.values()) == [decoded(published(), f"{EXPERTS}.gate_up_proj").size] * 2


def test_comfyuis_fp8_is_computed_once_into_a_pipe(times_read, tmp_path):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    source, pipe = save_wan(tmp_path, wan_weights("f4")), Pipe()
    options = {"quantize": "fp8", "runtime": "comfyui", "dtype": "bf16", "to": "safetensors"}
    weightcast.convert(source, pipe, **options, **TUNING)
    assert times_read(source, INNER) == {1}


@pytest.mark.parametrize("scheme", ["nvfp4a16", "fp8_dynamic", "w4a16_asym"])
def test_shards_and_diff_compute_once(scheme, source, weights, adapter, times_read, tmp_path):
    options = {"adapter": adapter, "quantize": scheme, **TUNING}
    # Shards of this size part fused layers, and codes from their scales.
    weightcast.convert(source, tmp_path / "out", max_shard_size=9000, **options)
    assert times_read(weights) == {1}
    assert weightcast.diff(source, tmp_path / "out", **options).equal
    assert times_read(weights) == {1}


def test_tasks_give_the_same_shards_and_compute_again_only_what_they_share(
    source, weights, adapter, times_read, tmp_path
):
    options = {"adapter": adapter, "quantize": "nvfp4a16", "max_shard_size": 90_000}
    weightcast.convert(source, tmp_path / "spread", executor=Inline(), **options)
    assert times_read(weights, [name for name in MATRICES if ".0.self_attn" in name]) == {1}
    weightcast.convert(source, tmp_path / "alone", **options)
    assert files_of(tmp_path / "spread") == files_of(tmp_path / "alone")


@pytest.mark.parametrize("scheme", ["nvfp4a16", "fp8_dynamic"])
def test_each_layer_reports_only_its_own_losses(scheme, tmp_path):
    arrays = {name: normal(*array.shape) for name, array in ARRAYS.items()}
    for count, name in enumerate(MATRICES):
        arrays[name][0, :count] = 1e-20
    source = quantizing.save_model(tmp_path / "source", arrays)
    report = weightcast.convert(source, tmp_path / "out", quantize=scheme, dtype="f16", **TUNING)
    assert sorted(each.flushed for each in report.tensors if each.flushed) == list(range(1, len(MATRICES)))


@pytest.fixture
def scratch_sizes(monkeypatch):
    """Gives the size of each scratch file that holds results just now. Volumes are as small as the models are."""
    sizes, write_at = Counter(), ScratchFile.write_at

    def measuring(file, data, offset):
        write_at(file, data, offset)
        sizes[file] = max(sizes[file], offset + len(data))

    monkeypatch.setattr(ScratchFile, "write_at", measuring)
    monkeypatch.setattr(rooms, "_SMALLEST_VOLUME", 64 << 10)
    return lambda: [size for file, size in list(sizes.items()) if not file._closed]


@pytest.mark.parametrize("scheme", ["nvfp4a16", "fp8_block"])
def test_scratch_holds_the_quantized_parts_but_few_dense_weights(scheme, scratch_sizes, monkeypatch, tmp_path):
    # Blocks of very wide rows are measured first too.
    monkeypatch.setattr("weightcast.formats.ops.quantization.wide_blocks._MOST_BAND_BYTES", 0)
    arrays, held = quantizing.llama(np.float32, blocks=12), []

    def progress(done, total):
        held.append(sum(scratch_sizes()))

    source = quantizing.save_model(tmp_path / "source", arrays)
    weightcast.convert(source, tmp_path / "out", quantize=scheme, dtype="bf16", threads=1, progress=progress)
    dense_block = sum(array.nbytes for array in arrays.values()) / 2 / 12
    assert max(held) < (tmp_path / "out/model.safetensors").stat().st_size + 2 * dense_block
    assert held[-1] < 2 * dense_block


def test_scratch_leaves_most_descriptors_to_others(scratch_sizes, source, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(rooms, "descriptor_limit", lambda: 32)
    monkeypatch.setattr(rooms, "_SMALLEST_VOLUME", 1)
    counts = []
    options = {"adapter": adapter, "quantize": "fp8_dynamic", **TUNING}
    weightcast.convert(source, tmp_path / "out", progress=lambda *_: counts.append(len(scratch_sizes())), **options)
    assert max(counts) == 2


def test_dense_weights_leave_scratch_when_their_file_is_written(scratch_sizes):
    weight = ARRAYS[MATRICES[0]]
    again = quantize.largest_in(Leaves("deflated").values(weight), DType.BF16).input_again()
    with closing(Scratch()) as scratch:
        Pipeline.of().run([Tensor("t", DType.U8, (again.size,), (1,), again)], Collecting(), scratch)
        assert sum(scratch_sizes()) == weight.nbytes
        scratch.release_unless_needed([])
        assert not scratch_sizes()


@pytest.mark.parametrize("is_named", [False, True])
def test_a_folder_in_memory_is_filled_only_if_named(is_named, scratch_sizes, source, adapter, tmp_path, monkeypatch):
    options, held = {"adapter": adapter, "quantize": "nvfp4a16", "scratch_dir": tmp_path if is_named else None}, []
    weightcast.convert(source, tmp_path / "out", **options)
    monkeypatch.setattr(rooms, "is_in_memory", lambda folder: True)
    monkeypatch.setattr(rooms, "_MOST_BYTES_WITHOUT_DISK", 0)
    assert weightcast.diff(source, tmp_path / "out", progress=lambda *_: held.extend(scratch_sizes()), **options).equal
    assert bool(held) == is_named


@pytest.mark.parametrize("free_bytes", [0, 200_000])
def test_without_room_the_weights_are_computed_again(free_bytes, source, weights, adapter, times_read, tmp_path):
    options = {"adapter": adapter, "quantize": "nvfp4a16", "scratch_dir": tmp_path, **TUNING}
    roomy = weightcast.convert(source, tmp_path / "roomy", **options)
    times_read(weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rooms, "free_bytes", lambda folder: free_bytes)
        tight = weightcast.convert(source, tmp_path / "tight", **options)
    assert 1 < max(times_read(weights)) <= 3
    assert files_of(tmp_path / "tight") == files_of(tmp_path / "roomy")
    assert (errors_in(tight), tight.remarks) == (errors_in(roomy), roomy.remarks)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_spill_does_not_wait_for_parts_that_no_worker_has_begun(order, threads):
    weight, grid = ARRAYS[MATRICES[0]], Grid(Method.UINT4_ASYMMETRIC, DType.BF16, 128, 1, 128)
    parts = quantize.quantized(Leaves("deflated").values(weight), grid, "layer")
    first, second, third = (parts[number] for number in order)
    tensors = [Tensor("t", DType.U8, (each.size,), (1,), each) for each in (first, Spilled(second), third)]
    with closing(Scratch()) as scratch:
        Pipeline.of(threads=threads).run(tensors, collected := Collecting(), scratch)
    expected = quantizing.reference("w4a16_asym", weight).tensors
    assert collected.data == b"".join(expected[("_packed", "_scale", "_zero_point")[each]].tobytes() for each in order)
