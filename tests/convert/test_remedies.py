"""Each message that names a command or a flag is followed to the letter, and must lead to the right model."""

import numpy as np

from support import contents, described
from support.plain_files import save_safetensors
from support.remedies import follow


def test_keep_leaves_what_would_overflow(tmp_path):
    large = {"it's [big]": np.float32([1e9]), "also*": np.float32([-1e9])}
    source = save_safetensors(tmp_path / "in", {**large, "also fine": np.float32([1])})
    follow("--keep", "convert", source, tmp_path / "out.zt", "--dtype", "f16")
    assert contents(tmp_path / "out.zt") == described({**large, "also fine": np.float16([1])})
