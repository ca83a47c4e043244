"""Streams the values of the tensors that both sides have, and says how far each is from its reference.

Floats are measured as they stream by. Two tensors of one other type, such as integers or GGUF's blocks, are compared by
their bytes, which needs neither decoding nor numpy. They are read again and measured only if there is a difference.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from weightcast.api.diff.pairs import Difference, Pair, Unequal
from weightcast.common.globs import Globs, shell_pattern
from weightcast.common.reports import Report
from weightcast.common.toml_files import ensure_known_keys, ensure_type, load_toml
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.common.errors import OptionError, UnsupportedError, located
from weightcast.formats.common.quick_init import quick_init
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import (
    Tensor,
    as_numbers,
    block_name,
    computed,
    is_decodable,
    origin_of,
    readable_dtype,
    unreadable,
)
from weightcast.formats.core.writer import Consumer
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.measuring import default_implementation
from weightcast.formats.ops.measuring.measures import Tolerance, Worst, has_numbers
from weightcast.formats.ops.passthrough import unreported
from weightcast.formats.streaming.findings import Findings
from weightcast.formats.streaming.read_pass import Scratch

_Setting = dict[str, float]


class Tolerances:
    """How far each tensor may differ. A name pattern beats a dtype, which beats the options, and then the defaults."""

    def __init__(self, atol: float | None, rtol: float | None, path: str | None) -> None:
        given = {key: value for key, value in (("atol", atol), ("rtol", rtol)) if value is not None}
        options = {key: _checked(float(value), f"--{key}") for key, value in given.items()}
        root = load_toml(path) if path else {}
        with located(path=path):
            ensure_known_keys(root, ("defaults", "dtype", "name"), "the top level")
            self._base = _setting(root.get("defaults", {}), "[defaults]") | options
            self._by_dtype: dict[DType, _Setting] = {}
            for spelling, setting in _section(root, "dtype").items():
                dtype = _dtype(spelling)
                if self._by_dtype.setdefault(dtype, setting) is not setting:
                    raise OptionError(f"[dtype.{spelling}] sets {dtype} for the second time")
            by_name = _section(root, "name")
        self._usual = Tolerance(**self._base)
        self.patterns = Globs(by_name, "The tolerance pattern")
        self._by_pattern = list(by_name.values())

    def of(self, name: str, reference: DType, other: DType) -> Tolerance:
        if not (self._by_pattern or self._by_dtype):
            return self._usual
        rule = self.patterns.first_match(name)
        by_dtype = self._by_dtype.get(other, self._by_dtype.get(reference, {}))
        return Tolerance(**self._base | by_dtype | ({} if rule is None else self._by_pattern[rule]))


def _section(root: dict[str, Any], key: str) -> dict[str, _Setting]:
    section = root.get(key, {})
    ensure_type(section, (dict,), f"[{key}]")
    return {name: _setting(table, f"[{key}.{quoted(name)}]") for name, table in section.items()}


def _setting(table: Any, place: str) -> _Setting:
    ensure_type(table, (dict,), place)
    ensure_known_keys(table, Tolerance._fields, place)
    for key, value in table.items():
        ensure_type(value, (int, float), f"{key} in {place}")
    return {key: _checked(value, f"{key} in {place}") for key, value in table.items()}


def _checked(value: float, place: str) -> float:
    if not 0 <= value < math.inf or value > 1e308:
        raise OptionError(f"{place} must be finite and not negative, not {quoted(value)}")
    return float(value)


def _dtype(spelling: str) -> DType:
    try:
        return DType(spelling)
    except OptionError:
        raise OptionError(f"[dtype.{spelling}] names no dtype", "Spell it like bf16, f32 or f8_e4m3.") from None


@quick_init
@dataclass(frozen=True, slots=True)
class TensorDifference(Report):
    """How far the values of one tensor are apart."""

    name: str
    shape: tuple[int, ...]
    dtype_a: DType | None
    dtype_b: DType | None
    # How many elements lie outside the tolerance, or in a proof have other bits.
    failing: int
    # It is infinite where a NaN or an infinity meets anything else.
    max_abs_error: float | int
    # Where that error is, or None if there is none.
    max_abs_index: tuple[int, ...] | None
    # The largest error, as a share of A's value.
    max_rel_error: float
    max_rel_index: tuple[int, ...] | None
    atol: float
    rtol: float
    # GGUF's type in A, where `dtype_a` is None.
    block_type_a: str | None = None
    # GGUF's type in B, where `dtype_b` is None.
    block_type_b: str | None = None
    # The RMS of the errors over that of A's values, or None if F64 can't hold the squares.
    relative_rms_error: float | None = None


class Match(NamedTuple):
    """Two tensors of one name and shape."""

    a: Tensor
    b: Tensor

    @property
    def has_one_type(self) -> bool:
        return self.a.dtype is self.b.dtype and self.a.block_type == self.b.block_type

    @property
    def is_of_floats(self) -> bool:
        return all(tensor.dtype in CASTABLE or tensor.block_type for tensor in self)


class Compared(NamedTuple):
    tensors: list[TensorDifference]
    # Over all the floats together, those in blocks included.
    relative_rms_error: float | None
    # What A's nodes found on the way, such as overflows.
    findings: Findings


class Comparer:
    """If it `is_exact`, two tensors of one type must have the same bits. `paths` are those of A and B, for errors."""

    def __init__(self, paths: tuple[str, str], allowed: Tolerances, is_exact: bool, pipeline: Pipeline) -> None:
        self._paths = paths
        self._allowed = allowed
        self._is_exact = is_exact
        self._pipeline = pipeline
        self._implementation = default_implementation()
        self._expected_bytes = 0

    def compare(self, matches: Sequence[Match]) -> Compared:
        pairs = {match.a.name: self._first_pair(match) for match in matches}
        bytewise = [match for match in matches if pairs[match.a.name].tolerance is None]
        with closing(Scratch(self._pipeline.scratch_dir)) as scratch:
            findings = self._run(matches, pairs, scratch)
            unequal = {name: found for name in pairs if (found := findings.get(name, Unequal))}
            differences = {name: findings.get(name, Difference) or Difference() for name in pairs}
            # Even equal blocks count towards the overall error, unless that is zero.
            has_error = unequal or any(each.absolute.error for each in differences.values())
            again = [
                match
                for match in bytewise
                if (match.a.name in unequal or (has_error and match.is_of_floats)) and _is_measurable(match.a)
            ]
            measured = {match.a.name: self._value_pair(match) for match in again}
            if again:
                later = self._run(again, measured, scratch)
                differences |= {name: later.get(name, Difference) or Difference() for name in measured}
        tensors = []
        for match in matches:
            name = match.a.name
            if name in unequal:
                differences[name] = self._with_bits(match, differences[name], unequal[name], pairs[name])
            tensors.append(_describe(match, differences[name], self._tolerance(match)))
        overall = _overall([differences[match.a.name] for match in matches if match.is_of_floats])
        return Compared(tensors, overall, findings)

    def _first_pair(self, match: Match) -> Pair:
        if match.has_one_type and match.a.dtype not in CASTABLE and not any(map(unreadable, match)):
            a, b = match.a.values, match.b.values
            return Pair(a, b, self._implementation, (DType.U8, DType.U8), a.size, tolerance=None, by_bits=True)
        return self._value_pair(match)

    def _value_pair(self, match: Match) -> Pair:
        """Any blocks are decoded. The tensors are refused if their values can't be compared."""
        try:
            with located(path=self._paths[0]):
                reference = readable_dtype(a := _as_numbers(match.a))
            with located(path=self._paths[1], tensor=match.b.name):
                other = readable_dtype(b := _as_numbers(match.b))
                if not (has_numbers(reference) and has_numbers(other)):
                    raise UnsupportedError(f"{reference} can't be compared with {other}")
        except UnsupportedError as error:
            # --exclude applies only to A, which leaves B's tensor over.
            pattern = shell_pattern(origin_of(match.a).name)
            error.remedy = f"To compare the others, pass --exclude {pattern} --ignore-extra."
            raise
        by_bits = self._is_exact and match.has_one_type and match.a.dtype in CASTABLE
        types = reference, other
        return Pair(a.values, b.values, self._implementation, types, a.size, self._tolerance(match), by_bits)

    def _tolerance(self, match: Match) -> Tolerance:
        return self._allowed.of(match.a.name, match.a.dtype or DType.F32, match.b.dtype or DType.F32)

    def _run(self, matches: Sequence[Match], pairs: Mapping[str, Pair], scratch: Scratch) -> Findings:
        tensors = [computed(a, pairs[a.name], DType.U8, shape=(pairs[a.name].size,)) for a, _ in matches]
        self._expected_bytes += sum(pair.size for pair in pairs.values())
        self._pipeline.expect(self._expected_bytes)
        return self._pipeline.run(tensors, Consumer(), scratch)

    def _with_bits(self, match: Match, found: Difference, unequal: Unequal, pair: Pair) -> Difference:
        """Count the unequal bits where no values could be measured, or where equal values are not enough."""
        tensor = match.a
        position = _position_of_byte(tensor, unequal.first) if pair.tolerance is None else unequal.first
        if not _is_measurable(tensor):
            return Difference(unequal.items, Worst(math.inf, position), Worst(math.inf, position))
        if not self._is_exact:
            return found
        # Where the items are bytes, they count only if no value differs.
        failing = found.failing or unequal.items if pair.tolerance is None else unequal.items
        return found._replace(failing=failing, absolute=found.absolute if found.failing else Worst(0.0, position))


def _as_numbers(tensor: Tensor) -> Tensor:
    if tensor.block_type is None:
        return tensor
    # A damaged scale is a difference to report, and not an overflow to refuse.
    decoded = as_numbers(tensor)
    return computed(decoded, unreported(decoded.values), DType.F32)


def _is_measurable(tensor: Tensor) -> bool:
    if tensor.block_type is None:
        return has_numbers(tensor.dtype)
    return is_decodable(tensor)


def _position_of_byte(tensor: Tensor, offset: int) -> int:
    """The first element of the item or block that holds this byte."""
    if kind := tensor.block_type:
        return offset // kind.nbytes * kind.values
    return offset * 8 // readable_dtype(tensor).bits


def _overall(differences: Sequence[Difference]) -> float | None:
    sums = [each.sums() for each in differences]
    absolute = Worst(max((each.absolute.error for each in differences), default=0))
    relative = Worst(max((each.relative.error for each in differences), default=0))
    return _relative_rms(Difference(0, absolute, relative, [errors for errors, _ in sums], [each for _, each in sums]))


def _relative_rms(found: Difference) -> float | None:
    if found.absolute.error in (0, math.inf):
        return float(found.absolute.error)
    errors, references = found.sums()
    if not references and found.relative.error == math.inf:
        return math.inf
    if not all(sys.float_info.min <= each < math.inf for each in (errors, references)):
        return None
    return math.sqrt(errors) / math.sqrt(references)


def _describe(match: Match, found: Difference, tolerance: Tolerance) -> TensorDifference:
    a, b = match

    def index(worst: Worst) -> tuple[int, ...] | None:
        if (position := worst.position) is None:
            return None
        return tuple(position // stride % count for count, stride in zip(a.shape, dense_strides(a.shape), strict=True))

    return TensorDifference(
        name=a.name,
        shape=a.shape,
        dtype_a=a.dtype,
        dtype_b=b.dtype,
        failing=found.failing,
        max_abs_error=found.absolute.error,
        max_abs_index=index(found.absolute),
        max_rel_error=found.relative.error,
        max_rel_index=index(found.relative),
        atol=tolerance.atol,
        rtol=tolerance.rtol,
        block_type_a=block_name(a),
        block_type_b=block_name(b),
        relative_rms_error=_relative_rms(found),
    )
