"""Drawn pictures, and the embeddings that llama.cpp's libmtmd makes of them.

Run as a program, this file calls the library, which aborts on a file that it can't use. The records below have the
layouts of build 9222.
"""

import ctypes
import json
import subprocess
import sys
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np

MARKER = "<__media__>"


def drawn(width, height):
    """Rows of RGB bytes, with no symmetry among the sides or the colours."""
    y, x = np.mgrid[:height, :width]
    waves = np.stack([np.sin(x / 5 + y / 11), np.cos(y / 3) * x / width, np.sin(x * y / 97)], -1)
    return (127 + 100 * waves + np.random.default_rng(0).uniform(-25, 25, waves.shape)).astype(np.uint8)


def add_token(folder, text):
    """Give the folder's tokenizer a special token, after its others."""
    document = json.loads((path := folder / "tokenizer.json").read_text())
    added = document["added_tokens"]
    added.append(added[0] | {"id": max(len(document["model"]["vocab"]), added[-1]["id"] + 1), "content": text})
    path.write_text(json.dumps(document))
    return folder


def mmproj_of(path):
    return path.with_name(f"mmproj-{path.name}")


def llama_cpp_chunks(path, picture, mmproj=None, *, prompt=MARKER, min_tokens=-1, max_tokens=-1, with_logits=False):
    """What the language model in `path` is given: lists of tokens, and for each tile an array of embeddings.

    A picture of a size that needs no scaling reaches the tower as it does in transformers. A sound, as a vector
    of F32 samples, may take its place.
    """
    from support import llama_cpp

    data = path.with_suffix(".picture.npz")
    np.savez(data, picture)
    settings = [str(llama_cpp.folder() / "lib"), str(path), str(mmproj or mmproj_of(path)), str(data), prompt]
    command = [sys.executable, "-P", __file__, json.dumps([*settings, min_tokens, max_tokens, with_logits])]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stderr[-3000:]
    with np.load(data) as chunks:
        return [chunk if chunk.ndim == 2 else chunk.tolist() for chunk in chunks.values()]


def llama_cpp_answer(path, picture, prompt):
    """The chunks, and the language model's logits after the last of them."""
    *chunks, logits = llama_cpp_chunks(path, picture, prompt=prompt, with_logits=True)
    return chunks, np.float32(logits)


def llama_cpp_embeddings(path, picture, mmproj=None, **options):
    """One row for each of the picture's tokens."""
    chunks = llama_cpp_chunks(path, picture, mmproj, **options)
    return np.concatenate([chunk for chunk in chunks if isinstance(chunk, np.ndarray)])


def pixel_values(picture, mean=0.5, std=0.5):
    """A batch of one picture, as transformers' image processors give it where they need not scale it."""
    return ((picture / 255 - mean) / std).transpose(2, 0, 1)[None].astype(np.float32)


def check_embeddings(found, expected, tolerance=1e-2):
    """`expected` comes from transformers. ggml's GELU is a table of F16 values, so the two never agree closely."""
    expected = np.asarray(expected).reshape(-1, expected.shape[-1])
    assert found.shape == expected.shape, (found.shape, expected.shape)
    assert (error := np.abs(found - expected).max() / expected.std()) < tolerance, error


def _record(**fields):
    return type("Record", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _call(function, result, *arguments):
    function.restype = result
    value = function(*arguments)
    if result is c_void_p:
        assert value, function.__name__
        return c_void_p(value)
    return value


def _encode(libraries, path, mmproj, data, prompt, min_tokens, max_tokens, with_logits):
    llama, mtmd = (ctypes.CDLL(str(next(Path(libraries).glob(f"lib{name}.*")))) for name in ("llama", "mtmd"))
    llama.llama_backend_init()
    options = _call(llama.llama_model_default_params, _record(opaque=c_size_t * 9))
    model = _call(llama.llama_model_load_from_file, c_void_p, path.encode(), options)
    record = _record(
        use_gpu=c_bool,
        timings=c_bool,
        threads=c_int,
        markers=c_char_p * 2,
        flash_attention=c_int,
        warm_up=c_bool,
        min_tokens=c_int,
        max_tokens=c_int,
        callback=c_void_p * 2,
    )
    options = _call(mtmd.mtmd_context_params_default, record)
    options.use_gpu, options.threads, options.flash_attention, options.warm_up = False, 1, 0, False
    options.min_tokens, options.max_tokens = min_tokens, max_tokens
    context = _call(mtmd.mtmd_init_from_file, c_void_p, mmproj.encode(), model, options)
    picture = np.load(data)["arr_0"]
    if picture.ndim == 1:
        bitmap = _call(mtmd.mtmd_bitmap_init_from_audio, c_void_p, c_size_t(picture.size), picture.tobytes())
    else:
        bitmap = _call(mtmd.mtmd_bitmap_init, c_void_p, picture.shape[1], picture.shape[0], picture.tobytes())
    chunks = _call(mtmd.mtmd_input_chunks_init, c_void_p)
    text = _record(text=c_char_p, add_special=c_bool, parse_special=c_bool)(prompt.encode(), False, True)
    assert not mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), ctypes.byref(bitmap), c_size_t(1))
    results = []
    for number in range(mtmd.mtmd_input_chunks_size(chunks)):
        chunk = _call(mtmd.mtmd_input_chunks_get, c_void_p, chunks, c_size_t(number))
        shape = [mtmd.mtmd_input_chunk_get_n_tokens(chunk)]
        if mtmd.mtmd_input_chunk_get_type(chunk):
            assert not mtmd.mtmd_encode_chunk(context, chunk)
            values = _call(mtmd.mtmd_get_output_embd, POINTER(c_float), context)
            shape.append(llama.llama_model_n_embd_inp(model))
        else:
            values = _call(mtmd.mtmd_input_chunk_get_tokens_text, POINTER(c_int), chunk, ctypes.byref(c_size_t()))
        results.append(np.ctypeslib.as_array(values, shape).copy())
    if with_logits:
        results.append(_logits(llama, mtmd, model, context, chunks))
    np.savez(data, *results)


def _logits(llama, mtmd, model, projector, chunks):
    options = _call(llama.llama_context_default_params, _record(opaque=c_size_t * 32))
    context = _call(llama.llama_init_from_model, c_void_p, model, options)
    llama.llama_set_n_threads(context, 1, 1)
    start, sequence, batch, end = 0, 0, 512, ctypes.byref(c_int())
    assert not mtmd.mtmd_helper_eval_chunks(projector, context, chunks, start, sequence, batch, True, end)
    tokens = llama.llama_vocab_n_tokens(_call(llama.llama_model_get_vocab, c_void_p, model))
    return np.ctypeslib.as_array(_call(llama.llama_get_logits_ith, POINTER(c_float), context, -1), [tokens]).copy()


if __name__ == "__main__":
    _encode(*json.loads(sys.argv[1]))
