"""Compares what lies beside the weights: the side files that a conversion would carry, or GGUF's metadata."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from weightcast.api.diff.sides import Conversion, Side
from weightcast.common.arguments import Patterns
from weightcast.common.options import from_keywords
from weightcast.common.reports import Report
from weightcast.formats.common.errors import DamagedError, Error, OptionError, UnsupportedError
from weightcast.formats.common.remarks import Remark, note, warning
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import ByteSource, MemorySource
from weightcast.formats.registry import formats
from weightcast.models.config import CONFIG_NAME, WEIGHTS_KEY, Config, config_in, editable_copy, with_dtype
from weightcast.models.file_names import has_checkpoint_suffix, is_sums_file
from weightcast.models.side_file_rules import is_loader_file, is_tokenizer_file
from weightcast.places.base import Place
from weightcast.transforms.base import Output
from weightcast.transforms.driver import Driver, configured
from weightcast.transforms.metadata import EditMetadata
from weightcast.transforms.quantization import settings
from weightcast.transforms.quantization.comfyui import LAYERS_KEY, listed_layers, unmarked_layers
from weightcast.transforms.runtime import source_layout
from weightcast.transforms.side_files import SideFiles

MISSING, EXTRA, CHANGED = "missing", "extra", "changed"

# The name under which the keys of a GGUF file are reported.
METADATA = "metadata"

_CHUNK_BYTES = 1 << 20
_MOST_NAMED = 8


@dataclass(frozen=True)
class FileDifference(Report):
    """A side file that is not the same in both folders."""

    name: str
    # One of `missing` (from B), `extra` (in B) and `changed`.
    status: str
    # For a changed JSON file, the paths of the keys that differ.
    keys: tuple[str, ...] = ()
    # Whether this makes the two sides unequal.
    counts: bool = False

    def __str__(self) -> str:
        if self.keys:
            return f"{quoted(self.name)} differs in {listed(self.keys, _MOST_NAMED)}"
        state = {MISSING: "is missing from B", EXTRA: "is only in B", CHANGED: "differs"}[self.status]
        return f"{quoted(self.name)} {state}"


class ComparedFiles(NamedTuple):
    differences: tuple[FileDifference, ...] = ()
    remarks: Sequence[Remark] = ()
    # Whether a difference could have counted.
    counts: bool = False


def compare_files(a: Side, b: Side, conversion: Conversion, *, counts_all: bool, ignore_extra: bool) -> ComparedFiles:
    """A proof counts the config and the tokenizer. Whatever differs and does not count is named in a warning."""
    is_proof, is_exact = conversion.is_proof, conversion.is_proof and not b.is_dequantized
    a_embeds, b_embeds = a.runtime.embeds_side_files, b.runtime.embeds_side_files
    # In a proof, what only B has is something that the conversion doesn't give.
    has_keys = b_embeds and (a_embeds or a.models[0].layout or (is_proof and source_layout(b.models[0])))
    a_has_files = a.source.is_model_folder or a.has_files or is_proof
    # Beside a GGUF file, a conversion writes none of the files of transformers.
    has_files = a_has_files and b.source.is_model_folder and (a_embeds or not has_keys)
    found = list(_compare_header(a, b, conversion)) if is_exact and not b_embeds else []
    if not (has_keys or has_files or found):
        if counts_all:
            lone = b if a_has_files else a
            remedy = "Name the folder that holds it, or leave out --files."
            raise OptionError(
                "--files compares model folders, and this is not one", remedy, path=lone.source.place.path
            )
        text = "B holds only weights, so no config or tokenizer was compared."
        is_worth_saying = is_proof and (a.source.is_model_folder or a_embeds or a.models[0].files_from)
        return ComparedFiles(remarks=[note("side-files-not-compared", text)] if is_worth_saying else [])
    try:
        if has_keys:
            left, right = (b.runtime.embedded_settings(side.models[0].metadata) for side in (a, b))
            if differing := tuple(key for key in {**left, **right} if left.get(key) != right.get(key)):
                found.append(FileDifference(METADATA, CHANGED, differing))
        if has_files:
            is_part = ignore_extra and any(model.unselected for model in a.models)
            found += _compare_folders(a, b, conversion.keywords["include_files"], is_exact, is_part)
    except Error as error:
        if counts_all or is_proof:
            raise
        text = f"The side files were not compared: {error.path}: {error.cause}."
        return ComparedFiles(remarks=[warning("side-files-not-compared", text)])
    differences = tuple(
        replace(each, counts=counts_all or (is_proof and _changes_model(each)))
        for each in found
        if not (ignore_extra and each.status == EXTRA)
    )
    others = [each for each in differences if not each.counts]
    return ComparedFiles(differences, [_warning_about(others)] if others else [], counts_all or is_proof)


def _changes_model(difference: FileDifference) -> bool:
    """People go on to edit a model card, and to add results or a script. That leaves the model as it is."""
    file = difference.name.rpartition("/")[2]
    if file.endswith(".py") or has_checkpoint_suffix(file):
        return difference.status != EXTRA
    is_tokenizer = is_tokenizer_file(file) and not is_sums_file(file)
    return difference.name == METADATA or is_loader_file(file) or is_tokenizer


def _compare_header(a: Side, b: Side, conversion: Conversion) -> Iterator[FileDifference]:
    """Outside GGUF, a proof counts the texts that --metadata gives, and the layers that ComfyUI must scale."""
    given = from_keywords(EditMetadata, conversion.keywords).metadata
    # A PyTorch file leaves out `format`.
    texts = {key: value for key, value in given.items() if isinstance(value, str) and key != "format"}
    keys = {key for model in b.models for key, value in texts.items() if model.metadata.get(key) != value}
    in_b = {layer: each for model in b.models for layer, each in listed_layers(model.metadata).items()}
    layers = (item for model in a.models for item in unmarked_layers(model).items())
    if LAYERS_KEY not in given and any(in_b.get(layer) != each for layer, each in layers):
        keys.add(LAYERS_KEY)
    if keys:
        yield FileDifference(METADATA, CHANGED, tuple(sorted(keys)))


def _compare_folders(a: Side, b: Side, included: Patterns, is_exact: bool, is_part: bool) -> Iterator[FileDifference]:
    """`is_part` says that A stands for only some of B's tensors, which can't give the scheme or the dtype of all."""
    (left, skipped_in_a), (right, skipped_in_b) = _side_files(a, included), _side_files(b, included)
    # A file may be left out on just one side, such as a list of hashes beside the weights that it names.
    right |= {name: b.source.folder.child(name) for name in skipped_in_b if name in left and name not in right}
    # If so, the weights may have been quantized or dequantized, which adds or removes a scheme.
    types = [{tensor.dtype for model in side.models for tensor in model.tensors.values()} for side in (a, b)]
    types_differ = not is_exact and types[0] != types[1]
    for name in sorted({*left, *right}):
        file = name.rpartition("/")[2]
        if name not in left or name not in right:
            found = FileDifference(name, MISSING if name in left else EXTRA)
            is_scheme = types_differ and file in (settings.MODELOPT_SETTINGS, *settings.OWN_SETTINGS)
            is_skipped = name not in left and name in skipped_in_a and not (is_exact and _changes_model(found))
            if not (is_scheme or is_skipped):
                yield found
        elif not _same_bytes(left[name], right[name]):
            one, two = _document(name, left[name]), _document(name, right[name])
            if one is None or two is None:
                yield FileDifference(name, CHANGED)
                continue
            if file in (CONFIG_NAME, settings.MISTRAL_SETTINGS):
                has_schemes = all(settings.scheme_in(each, settings.SIDE_FILE_KEYS) for each in (one, two))
                counts_scheme = not is_part and (has_schemes or not types_differ)
                one, two = (_without_updates(each, counts_scheme, is_exact and not is_part) for each in (one, two))
            if keys := tuple(_differing_keys(one, two, is_exact)):
                yield FileDifference(name, CHANGED, keys)


def _warning_about(differences: Sequence[FileDifference]) -> Remark:
    more = f"; and {len(differences) - _MOST_NAMED:,} more" if len(differences) > _MOST_NAMED else ""
    return warning(
        "side-files-differ",
        f"The side files are not the same: {'; '.join(map(str, differences[:_MOST_NAMED]))}{more}. "
        "Pass --files to count that as a difference.",
    )


def _side_files(side: Side, included: Patterns) -> tuple[dict[str, Place | bytes], list[str]]:
    """The files that a conversion would carry, and the names of those that it would leave out."""
    driver: Driver = side
    if not side.has_files:
        driver = Driver(side.source)
        driver.context.output = Output(formats.named("safetensors").load_writer(), is_folder=True)
        driver.apply(configured([SideFiles], {"include_files": included}))
    carried = {name: content for model in driver.models for name, content in model.files.items()}
    return carried, driver.remarks.left_out_files


def _opened(content: Place | bytes) -> ByteSource:
    return MemorySource(content, "") if isinstance(content, bytes) else content.open()


def _same_bytes(left: Place | bytes, right: Place | bytes) -> bool:
    with closing(_opened(left)) as one, closing(_opened(right)) as two:
        starts = range(0, one.size, _CHUNK_BYTES)
        return one.size == two.size and all(_chunk(one, start) == _chunk(two, start) for start in starts)


def _chunk(file: ByteSource, start: int) -> bytes:
    file.read_ahead(start, file.size)
    return file.read(start, min(_CHUNK_BYTES, file.size - start))


def _document(name: str, content: Place | bytes) -> Config | None:
    """None unless the file is a JSON object of a size that we parse."""
    if not name.endswith(".json"):
        return None
    try:
        return config_in(content)
    except (DamagedError, UnsupportedError):
        return None


def _without_updates(config: Config, keeps_scheme: bool, keeps_dtype: bool) -> Config:
    """A config without what a conversion keeps true of the weights, as far as A's has not been through that."""
    if not keeps_scheme:
        config = settings.without_scheme(config, settings.CONFIG_KEYS)
    config, sections = editable_copy(config if keeps_dtype else with_dtype(config, DType.F32))
    sections[0].pop(WEIGHTS_KEY, None)
    return config


def _differing_keys(one: Mapping[str, Any], two: Mapping[str, Any], is_exact: bool) -> Iterator[str]:
    pending = [("", one, two)]
    for start, left, right in pending:
        for key in {**left, **right}:
            if isinstance(left.get(key), dict) and isinstance(right.get(key), dict):
                pending.append((f"{start}{key}.", left[key], right[key]))
            elif key not in left or key not in right or not _is_same(left[key], right[key], is_exact):
                yield start + key


def _is_same(left: object, right: object, is_exact: bool) -> bool:
    if is_exact:
        # To Python, 1, 1.0 and true are equal, but a loader may accept only one of them.
        return json.dumps(left, sort_keys=True) == json.dumps(right, sort_keys=True)
    # Python's JSON has NaN, which is not equal to itself.
    return left == right or repr(left) == repr(right)
