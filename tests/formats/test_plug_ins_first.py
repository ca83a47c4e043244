"""A plug-in that read a format before weightcast did goes on getting its files."""

import pickle

import pytest

import weightcast
from support import GOLDEN, normal
from support import other_files as other
from weightcast.formats import Index, Reader
from weightcast.formats.registry import plugins

FILES = {
    "npy": other.npy(normal(2)),
    "npz": other.npz({"w": normal(2)}),
    "pickle": pickle.dumps({"w": normal(2)}),
    "pytorch-tar": other.torch_tar({"w": normal(2)}),
}


class GreedyReader(Reader):
    def recognises(self, head):
        return True

    def parse(self, source):
        return Index("theirs", [])


class BrokenReader(GreedyReader):
    def recognises(self, head):
        raise RuntimeError


def install(monkeypatch, kind):
    plugin = plugins.Plugin(plugins.READER_GROUP, "theirs", "package", kind, None)
    monkeypatch.setattr(plugins, "discover", lambda group: (plugin,) if group == plugin.group else ())


@pytest.mark.parametrize("name", FILES)
def test_a_plug_in_gets_the_file_unless_it_is_broken(tmp_path, monkeypatch, name):
    (tmp_path / "in").write_bytes(FILES[name])
    install(monkeypatch, GreedyReader)
    assert weightcast.inspect(tmp_path / "in").format == "theirs"
    install(monkeypatch, BrokenReader)
    assert weightcast.inspect(tmp_path / "in").format == name


def test_a_plug_in_never_gets_the_common_formats(monkeypatch):
    install(monkeypatch, GreedyReader)
    assert weightcast.inspect(GOLDEN / "model.pt").format == "pytorch"
