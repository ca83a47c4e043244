"""--strict turns every warning into a refusal."""

import os

import numpy as np
import pytest

import weightcast
from support import contents, described, listing, normal
from support.places import ObjectSite
from support.plain_files import save_safetensors
from support.remedies import flags_in, refusal, succeed

TINY = {"a": normal(300), "b": np.float32([1e-30, 1])}


@pytest.mark.parametrize("dry_run", [False, True])
def test_what_the_plan_shows_is_refused_before_any_data_is_read(tmp_path, dry_run):
    source, seen = save_safetensors(tmp_path / "in", {"module.w": normal(2)}), []
    options = {"strict": True, "dry_run": dry_run, "progress": lambda *counts: seen.append(counts)}
    with pytest.raises(weightcast.UnsupportedError, match=r"2 warnings: \(1\) --keep 'typo'.*\(2\).*'module\.'"):
        weightcast.convert(source, tmp_path / "out.zt", keep="typo", **options)
    assert seen == []
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("name", ["out.zt", "folder"])
def test_what_only_the_data_shows_leaves_the_old_output(tmp_path, name):
    source = save_safetensors(tmp_path / "in", TINY)
    weightcast.convert(source, tmp_path / name)
    before = listing(tmp_path)
    with pytest.raises(weightcast.UnsupportedError, match="1 value flushed to zero"):
        weightcast.convert(source, tmp_path / name, dtype="f16", strict=True, overwrite=True)
    assert contents(tmp_path / name) == described(TINY)
    assert listing(tmp_path) == before


def test_shards_that_were_already_uploaded_are_taken_back(tmp_path):
    site, source = ObjectSite(), save_safetensors(tmp_path / "in", TINY)
    with pytest.raises(weightcast.UnsupportedError, match="flushed to zero"):
        weightcast.convert(source, site.place("model"), dtype="f16", max_shard_size=100, strict=True)
    assert site.everything() == {}


def test_the_refusal_passes_on_the_advice_of_its_warning(tmp_path):
    arguments = "convert", save_safetensors(tmp_path / "in", {"module.w": normal(2)}), tmp_path / "out.zt", "--strict"
    succeed(*arguments, *flags_in(refusal(*arguments), "--strip-prefix"))
    assert contents(tmp_path / "out.zt") == described({"w": normal(2)})
