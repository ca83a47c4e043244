import dataclasses
import pickle

import pytest

from weightcast.formats.common.frozen import frozen


@frozen(slots=True)
class Point:
    x: int
    note: str = dataclasses.field(default="", compare=False)
    secret: str = dataclasses.field(default="", repr=False)


def test_it_compares_hashes_prints_and_pickles_as_a_frozen_dataclass_does():
    assert Point(1, "a") == Point(1, "b")
    assert Point(1) != Point(1, secret="s")
    assert Point(1) != (1, "", "")
    assert len({Point(1, "a"), Point(1, "b"), Point(2)}) == 2
    assert repr(Point(1, "a", "s")) == "Point(x=1, note='a')"
    assert pickle.loads(pickle.dumps(Point(1))) == dataclasses.replace(Point(2), x=1)
    with pytest.raises(dataclasses.FrozenInstanceError, match="cannot assign to field 'x'"):
        Point(1).x = 2
