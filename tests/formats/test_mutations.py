"""A quick, seeded relative of `make fuzz`."""

import random

import pytest

import weightcast
from support.fuzzing import TARGETS, exercise, parse


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice((1, 1, 2, 5))):
        # Indexes lie at one end of a file or the other.
        distance = generator.randrange(min(len(data), 1500))
        position = distance if generator.random() < 0.5 else len(data) - 1 - distance
        replacement = generator.choice([generator.randbytes(1), b"\0", b"\xff", b"\xff" * 8, b"", b"\1"])
        data[position : position + max(1, len(replacement))] = replacement
    return bytes(data)


@pytest.mark.parametrize("target", TARGETS)
def test_only_our_errors_escape_from_mutated_files(target):
    make_seeds, as_file = TARGETS[target]
    generator, seeds, outcomes = random.Random(target), make_seeds(), set()
    for seed in seeds:
        parse(as_file(seed))
    for _ in range(600):
        file = as_file(mutated(generator.choice(seeds), generator))
        exercise(file)
        try:
            outcomes.add(bool(parse(file)))
        except weightcast.Error:
            outcomes.add(False)
    assert outcomes == {True, False}
