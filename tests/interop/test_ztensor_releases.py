"""Our zTensor files, read by each generation's own release in an environment of its own."""

import filecmp
import json
import subprocess
import sys

import numpy as np
import pytest

import weightcast
from support import GOLDEN, ROOT, contents, listing, normal, sha256
from support import torch_files as pt

DIGESTS = """
import hashlib, json, sys, ztensor
reader = ztensor.Reader(sys.argv[1])
if hasattr(reader, "tensor_names"):
    arrays = {name: reader.read_tensor(name, verify_checksum=True) for name in reader.tensor_names}
else:
    arrays = {name: reader.read_numpy(name) for name in reader.keys()}
print(json.dumps({name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in arrays.items()}))
"""

PROGRAM = """
import sys, ml_dtypes, numpy as np
import {module} as ztensor
if len(sys.argv) > 2:
    with ztensor.Writer(sys.argv[1]) as writer:
        writer.add_tensor("z", np.arange(6, dtype=np.float32).reshape(2, 3).T)
        writer.add_tensor("packed", np.ones(500, ml_dtypes.bfloat16), compress=True)
        writer.add_tensor("level", np.ones(500, np.int64), compress=9)
        writer.add_tensor("a", np.array([True, False]), compress=False)
with ztensor.Reader(sys.argv[1]) as reader:
    print(reader.tensor_names, len(reader), "z" in reader, "nothing" in reader)
    for item in reader:
        array = reader.read_tensor(item.name)
        is_view = getattr(array, "_reader_ref", None) is reader
        print(item.name, item.shape, item.dtype_str, item.encoding, item.encoding == "raw" and item.size, is_view)
        print(hasattr(array, "_reader_ref"), array.dtype, array.shape, array.tobytes(), reader[item.name].tobytes())
    try:
        reader.read_tensor("nothing")
    except ztensor.ZTensorError:
        print("refused")
    print(reader[0].name)
"""


def python_of(release):
    return ROOT / f".venv-only-ztensor-{release}/bin/python"


def output_of(python, script, *arguments):
    return subprocess.run([python, "-c", script, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("compress", [None, "zstd"])
@pytest.mark.parametrize(
    ("to", "release"), [("ztensor-1.1", "1.1.1"), ("ztensor-1.1", "1.2.3"), ("ztensor-1.2", "1.2.3")]
)
def test_older_releases_read_what_we_write(tmp_path, to, release, compress):
    with weightcast.open(GOLDEN / "generation-1.1.zt") as classic, weightcast.open(GOLDEN / "dtypes.pt") as modern:
        arrays = {name: classic[name] for name in classic.names} | {"frames": normal(700_000), "empty": normal(0, 3)}
        arrays |= {name: modern[name] for name in ("e4m3", "e5m2fnuz") if to == "ztensor-1.2"}
    root = pt.tensors(arrays)
    source = pt.save(tmp_path / "in.pt", root | {"tied": root["frames"]})
    weightcast.convert(source, tmp_path / "out.zt", to=to, compress=compress, metadata={"by": "test"})
    expected = {name: sha256(array.tobytes()) for name, array in (arrays | {"tied": arrays["frames"]}).items()}
    assert json.loads(output_of(python_of(release), DIGESTS, tmp_path / "out.zt")) == expected


@pytest.mark.parametrize("compress", [None, "zstd"])
def test_the_current_release_reads_every_dtype_and_shape(tmp_path, compress):
    import ztensor

    weightcast.convert(
        GOLDEN / "generation-2.zt", path := str(tmp_path / "out.zt"), compress=compress, metadata={"k": [1.5]}
    )
    with ztensor.open(path) as ours, ztensor.open(str(GOLDEN / "generation-2.zt")) as theirs:
        found, expected = (
            {t.name: (t.dtype, t.logical, t.shape, t.tobytes()) for t in each.values()} for each in (ours, theirs)
        )
        assert found == expected
        assert ours.attributes == {"k": [1.5]}
        assert tuple(ours.verify(deep=True)) == (len(expected), 0)


def test_the_current_release_finds_a_delta_sound_and_refuses_to_load_it():
    import ztensor.numpy

    path = str(GOLDEN / "frozen/ztensor-delta.zt")
    with ztensor.open(path) as file:
        assert tuple(file.verify(deep=True)) == (1, 0)
    with pytest.raises(ValueError, match=r"cannot hold weightcast\.delta/1"):
        ztensor.numpy.load_file(path)


def test_a_program_for_1_1_behaves_the_same_after_changing_its_import(tmp_path):
    theirs = python_of("1.1.1"), PROGRAM.format(module="ztensor")
    ours = sys.executable, PROGRAM.format(module="weightcast.compat.ztensor")
    assert output_of(*ours, tmp_path / "ours.zt", "write") == output_of(*theirs, tmp_path / "theirs.zt", "write")
    for path in (tmp_path / "ours.zt", tmp_path / "theirs.zt", GOLDEN / "generation-0.1.zt"):
        assert output_of(*ours, path) == output_of(*theirs, path)
    assert contents(tmp_path / "ours.zt")["z"][2] == np.float32([0, 3, 1, 4, 2, 5]).tobytes()


def test_the_committed_golden_files_are_what_make_golden_gives(tmp_path):
    subprocess.run([sys.executable, GOLDEN / "generate.py", tmp_path], check=True)
    made = listing(tmp_path)
    files = [path.name for path in GOLDEN.glob("*.*") if path.suffix not in (".py", ".toml", ".md")]
    assert made == sorted([*files, *(f"joint/{name}" for name in listing(GOLDEN / "joint"))])
    assert filecmp.cmpfiles(tmp_path, GOLDEN, made, shallow=False)[0] == made
