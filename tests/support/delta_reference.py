"""A decoder of deltas that follows contributing/delta-encoding.md and planes.md, and uses none of weightcast."""

import itertools
import math
import struct

import cbor2
import zstandard
from xxhash import xxh3_64_intdigest

MIB = 1 << 20
FLOATS = {"F64": (8, 52), "C128": (8, 52), "F32": (4, 23), "C64": (4, 23), "F16": (2, 10), "C32": (2, 10)}
FLOATS |= {"BF16": (2, 7), "F8_E4M3": (1, 3), "F8_E4M3FNUZ": (1, 3), "F8_E5M2": (1, 2), "F8_E5M2FNUZ": (1, 2)}
LETTERS = {1: "B", 2: "H", 4: "I", 8: "Q"}


def split(file):
    """A delta's entries, and the bytes of its part."""
    offset, length = struct.unpack_from("<QQ", file, len(file) - 40)
    found = cbor2.loads(file[offset : offset + length])["objects"]["weightcast.delta/1"]
    start, size = found["parts"]["frames"]["blob"]
    index = zstandard.decompress(found["attributes"]["index"], found["attributes"]["index_length"])
    return cbor2.loads(index), file[start : start + size]


def stored_frames(file, sizes):
    """Each stored tensor's entry, with its frames and their two hashes. `sizes` has each tensor's size in bytes."""
    entries, part = split(file)
    for entry in (each for each in entries if "tied_to" not in each):
        segment, part = part[: entry["length"]], part[entry["length"] :]
        table = segment[len(segment) - 20 * math.ceil(sizes[entry["name"]] / MIB) :]
        rows = list(struct.iter_unpack("<IQQ", table))
        ends = itertools.accumulate(row[0] for row in rows)
        yield entry, [(segment[end - size : end], *hashes) for end, (size, *hashes) in zip(ends, rows, strict=True)]


def decode(file, bases, sizes):
    """The bytes of each tensor, from those of the base's."""
    result = {}
    for entry, frames in stored_frames(file, sizes):
        name, made = entry["name"], []
        base = bases[entry.get("base_name", name)] if "base_digest" in entry else bytes(sizes[name])
        for number, (stored, before, after) in enumerate(frames):
            old = base[number * MIB :][:MIB]
            made.append(apply(stored, old, entry["type"]))
            assert (before, after) == (xxh3_64_intdigest(old) * ("base_digest" in entry), xxh3_64_intdigest(made[-1]))
        result[name] = b"".join(made)
        assert entry["digest"] == digest(result[name])
        assert entry.get("base_digest") in (None, digest(base))
    return {entry["name"]: result[entry.get("tied_to", entry["name"])] for entry in split(file)[0]}


def digest(data):
    hashes = (xxh3_64_intdigest(data[start : start + MIB]) for start in range(0, len(data), MIB))
    return xxh3_64_intdigest(b"".join(each.to_bytes(8, "little") for each in hashes))


def apply(stored, base, kind):
    if not stored:
        return base
    if stored[0] == 0:
        return planes(stored[1:], len(base))
    width, mantissa = FLOATS.get(kind, (1, 7))
    layout, sign = f"<{len(base) // width}{LETTERS[width]}", 1 << 8 * width - 1
    words = list(struct.unpack(layout, base))
    exponents = [word % sign >> mantissa for word in words]
    order = sorted(range(len(words)), key=exponents.__getitem__)
    if stored[0] == 1:
        steps = zip(order, map(unfolded, struct.unpack(layout, planes(stored[1:], len(base)))), strict=True)
    else:
        steps = sparse_steps(stored[1:], order, exponents)

    def inverted(word):
        return word ^ sign - 1 if kind in FLOATS and word & sign else word

    for position, step in steps:
        words[position] = inverted((inverted(words[position]) + step) % (2 * sign))
    return struct.pack(layout, *words)


def unfolded(number):
    return -(number + 1) // 2 if number % 2 else number // 2


def bits(data):
    return (byte >> place & 1 for byte in data for place in range(8))


def sparse_steps(body, order, exponents):
    ceiling, count, long_count = struct.unpack_from("<HII", body)
    signs, codes = body[10:][: math.ceil(count / 8)], body[10 + math.ceil(count / 8) :]
    unary_end = 4 + int.from_bytes(codes[:4], "little")
    unary = map(len, "".join(map(str, bits(codes[4:unary_end]))).split("1"))
    low = bits(codes[unary_end:])
    groups = [min(32, size - start) for size in (count, long_count, long_count) for start in range(0, size, 32)]
    widths = list(itertools.accumulate(unfolded(next(unary)) for _ in groups))
    numbers = [
        (next(unary) << width) + sum(next(low) << place for place in range(width))
        for size, width in zip(groups, widths, strict=True)
        for _ in range(size)
    ]
    sequence = [position for position in order if exponents[position] < ceiling] + list(range(len(order)))
    long = dict(zip(selected(range(count), numbers[count:][:long_count]), numbers[count + long_count :], strict=True))
    for number, (position, is_negative) in enumerate(
        zip(selected(sequence, numbers[:count]), bits(signs), strict=False)
    ):
        size = long[number] + 2 if number in long else 1
        yield position, -size if is_negative else size


def selected(sequence, gaps):
    return [sequence[end - 1] for end in itertools.accumulate(gap + 1 for gap in gaps)]


def planes(frame, size):
    width, rotation = frame[8:10]
    count, rest, found = size // width, frame[10 + 4 * width :], []
    for length in struct.unpack_from(f"<{width}I", frame, 10):
        found.append(rest[:length] if length == count else zstandard.decompress(rest[:length], count))
        rest = rest[length:]
    words = (int.from_bytes(word, "little") for word in zip(*found, strict=True))
    return b"".join((word >> rotation | (word & rotation) << 8 * width - 1).to_bytes(width, "little") for word in words)
