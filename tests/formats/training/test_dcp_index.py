"""The indexes of many ranks: what their size costs, and that the shortcuts through them change no result."""

import pickletools

import pytest

import weightcast
from support import contents, described, normal
from support import training_files as training
from support.dcp_files import with_adam
from weightcast.formats.pytorch import unpickler
from weightcast.formats.training import dcp_data

WEIGHTS = {"a": normal(64, 3), "b": normal(64), "слой": normal(64, 1, 2, 2)}


@pytest.fixture
def save(tmp_path):
    def save(weights=WEIGHTS, ranks=32, **options):
        return training.write_files(tmp_path / "run", with_adam(weights, ranks, **options))

    return save


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_the_model_is_joined(save, protocol):
    assert contents(save(protocol=protocol)) == described(WEIGHTS)


def test_records_that_a_frame_or_a_window_cuts_are_read(save):
    weights = {f"layer{number}": normal(64, 2) + number for number in range(6)}
    folder = save(weights, 64)
    assert [each.name for each, _, _ in pickletools.genops((folder / ".metadata").read_bytes())].count("FRAME") > 1
    assert contents(folder) == described(weights)


def test_few_records_are_interpreted(save, monkeypatch):
    folder, built = save({"a": WEIGHTS["a"]}, 64), counted(monkeypatch, unpickler.Dialect, "built")
    weightcast.open(folder).close()
    # Each of the 192 chunks has three objects. Only a rank's first place, which spells out its file, is interpreted.
    assert len(built) < 2 * 64 + 32


def test_an_index_that_shares_objects_among_its_records_is_read(save):
    def share(metadata):
        for index in metadata.storage_data:
            index.offset = metadata.state_dict_metadata[index.fqn].chunks[index.index].offsets

    assert contents(save(edit=share)) == described(WEIGHTS)


def test_records_follow_an_entry_of_the_memo_that_is_overwritten(save):
    """From the third of its places on, a rank's file has another name, as it would to Python's own unpickler."""
    index = save({"a": WEIGHTS["a"], "c": WEIGHTS["a"]}, 4) / ".metadata"
    data = index.read_bytes()
    operations = [(each.name, argument, position) for each, argument, position in pickletools.genops(data)]
    spelled = next(position for _, argument, position in operations if argument == "__2_0.distcp")
    number = sum(name == "MEMOIZE" and position < spelled for name, _, position in operations)
    uses = [position for name, argument, position in operations if name.endswith("GET") and argument == number]
    cut = next(position for name, _, position in operations if name == "BUILD" and position > uses[1])
    index.write_bytes(data[:cut] + b"\x8c\x0c__9_0.distcpr" + number.to_bytes(4, "little") + b"0" + data[cut:])
    with pytest.raises(weightcast.Error, match=r"__9_0\.distcp"):
        weightcast.open(index.parent)


@pytest.mark.parametrize(
    ("options", "taken"),
    [({}, 3), ({"key": "optimizer.exp_avg"}, 3), ({"include": ["b"]}, 1), ({"all": True}, 9)],
    ids=["default", "key", "include", "all"],
)
def test_only_the_selected_tensors_get_nodes_for_their_chunks(save, tmp_path, monkeypatch, options, taken):
    folder, made = save(ranks=8), counted(monkeypatch, dcp_data.StoredItem, "values")
    weightcast.convert(folder, tmp_path / "out.safetensors", **options)
    assert len(made) == 8 * taken


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda metadata: metadata.state_dict_metadata["model.b"].chunks.pop(5), "leave a gap"),
        (lambda metadata: metadata.storage_data.pop(list(metadata.storage_data)[46]), r"\[10\] is stored in no file"),
        (lambda metadata: setattr(list(metadata.storage_data.values())[46], "offset", 1 << 33), "truncated"),
    ],
    ids=["chunk", "place", "offset"],
)
def test_a_hole_is_refused(save, edit, cause):
    with pytest.raises(weightcast.DamagedError, match=rf"model\.b.*{cause}"):
        weightcast.open(save(edit=edit))


def test_a_lost_rank_is_refused(save):
    folder = save()
    (folder / "__17_0.distcp").unlink()
    with pytest.raises(weightcast.Error, match=r"__17_0\.distcp"):
        weightcast.open(folder)


def test_verify_checks_the_optimizer_too(save):
    file = save(ranks=4) / "__3_0.distcp"
    data = bytearray(file.read_bytes())
    data[data.rindex(WEIGHTS["b"][-1].tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(weightcast.DamagedError, match=r"optimizer\.exp_avg_sq\..*checksum mismatch"):
        weightcast.verify(file.parent)


def test_the_like_model_files_of_zero_3_are_interpreted_once(tmp_path, monkeypatch):
    def interpreted(ranks):
        folder = training.save_zero(tmp_path / str(ranks), [WEIGHTS], 3, ranks)
        with monkeypatch.context() as patch:
            pickles = counted(patch, unpickler, "read")
            assert contents(folder) == described(WEIGHTS)
        return len(pickles)

    assert interpreted(8) == interpreted(2)
