"""Checks the sums of the files that a conversion reads. Files that it leaves alone are not read for their sums."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from weightcast.engine.pipeline import storages_behind
from weightcast.formats.common.remarks import Remark
from weightcast.models.config import CONFIG_NAME
from weightcast.models.file_names import has_checkpoint_suffix, is_weights, parse_entry
from weightcast.models.model import Model
from weightcast.models.open import Source
from weightcast.models.side_file_rules import LeftOut, is_tokenizer_file, reason_to_leave_out
from weightcast.places.base import Place
from weightcast.planning.files import Copy, ShardIndex
from weightcast.planning.plan import ConsumedInputs
from weightcast.planning.weights import WeightsFile
from weightcast.sums.checks import SumChecks
from weightcast.sums.lists import lacking, may_name, read_list
from weightcast.transforms.runtime import runtime_of
from weightcast.transforms.side_files import SideFiles
from weightcast.transforms.side_files.file_choice import matches_file


def find_checks(
    consumed: ConsumedInputs, sums_files: Sequence[list[str]], lent_sums: list[str]
) -> tuple[SumChecks, list[Remark]]:
    """`sums_files` has those of each input, and `lent_sums` those in the folder of --files-from."""
    checks, notes = SumChecks(), list[Remark]()
    copies = [content.place for content in consumed.files.values() if isinstance(content, Copy)]
    # The file of a delta reads its base too.
    lone = () if consumed.is_folder else consumed.files.values()
    written = (each.arranged for each in lone if isinstance(each, WeightsFile))
    storages = storages_behind([*chain(*(model.tensors.values() for model in consumed.models), *written)])
    needed = {checks.key(storage.source.path) for storage in storages}
    is_whole = not any(model.unselected for model in consumed.models)
    used = needed | {checks.key(place.path) for place in copies}

    def add_lists(folder: Place, names: list[str], files: set[str], is_listing: bool) -> dict[str, list[str]]:
        """Return what each list names that is not among `files`. A list of files that are left alone is not read."""
        read = [file for file in files if checks.key(folder.child(file).path) in used and not _is_document(file)]
        absent = {}
        for name in names:
            if any(may_name(name, file, files) for file in read):
                matched, remarks = read_list(folder, name, files, is_listing=is_listing)
                notes.extend(remarks)
                checks.add_lines(folder, name, (line for line in matched.present if not _is_document(line.name)))
                absent[name] = matched.absent
        return absent

    for source, names in zip(consumed.inputs, sums_files, strict=True):
        files = set(source.list_files()) if source.is_listed else source.weight_files() | _probed_config(source)
        # A file of which no tensor is taken is read only for its index. The one that a loader opens always counts.
        entries = {model.folder + source.entry_of(model) for model in source.models}
        read = entries.union(_settings(consumed, files) if source.is_model_folder else ())
        weights = (
            name for name in source.weight_files() if is_whole or checks.key(source.folder.child(name).path) in needed
        )
        places = list(map(source.folder.child, sorted(read.union(weights))))
        used.update(checks.key(place.path) for place in places)
        absent = add_lists(source.folder, names, files, source.is_listed)
        if source.is_model_folder and source.is_listed:
            _ensure_none_missed(consumed, source.folder, absent, source.models)
        checks.add_recorded(places)
    if lender := consumed.models[0].files_from:
        files, source = set(consumed.models[0].files_there), consumed.inputs[0]
        used.update(checks.key(lender.child(name).path) for name in _settings(consumed, files))
        own = set(source.list_files() if source.is_model_folder else ())
        # That folder lends no weights, and no file that the source has itself.
        wanted = {
            name: [file for file in absent if not (file in own or is_weights(file) or has_checkpoint_suffix(file))]
            for name, absent in add_lists(lender, lent_sums, files, True).items()
        }
        _ensure_none_missed(consumed, lender, wanted, source.models)
    checks.add_recorded(copies)
    checks.keep_only(used)
    return checks, notes


def _is_document(name: str) -> bool:
    """No loader reads these, and people and the Hub go on editing them after a model's sums were made."""
    return name.endswith((".md", ".gitattributes"))


def _probed_config(source: Source) -> set[str]:
    return {CONFIG_NAME} if source.is_model_folder and source.folder.child(CONFIG_NAME).is_file() else set()


def _settings(consumed: ConsumedInputs, files: Iterable[str]) -> Iterator[str]:
    """The side files that go into the output in some other way than as copies."""
    configs = {model.folder + name for model in consumed.models for name in (CONFIG_NAME, "adapter_config.json")}
    rewritten = {name for name, content in consumed.files.items() if isinstance(content, bytes | ShardIndex)}
    if not (consumed.is_folder or runtime_of(consumed.format).embeds_side_files):
        # A delta has these inside it.
        rewritten.update(*(model.files for model in consumed.models))
    for name in files:
        is_for_keys = is_tokenizer_file(name) or name.startswith(("generation_config.", "additional_chat_templates/"))
        if name in configs or name in rewritten or (runtime_of(consumed.format).embeds_side_files and is_for_keys):
            yield name


def _ensure_none_missed(
    consumed: ConsumedInputs, folder: Place, absent: Mapping[str, list[str]], models: Sequence[Model]
) -> None:
    """People often fetch only one of a model's formats, so only what could have changed the result is missed."""
    stems = {model.folder: model.stem for model in models}
    exclusions = [each.exclude_files for each in consumed.transforms if isinstance(each, SideFiles)]

    def is_missed(path: str) -> bool:
        home, slash, file = path.rpartition("/")
        # The config is read even where it is not copied.
        if file == CONFIG_NAME and home + slash in stems:
            return True
        if not (consumed.is_folder or runtime_of(consumed.format).embeds_side_files):
            return False
        reason = reason_to_leave_out(path, stems)
        is_lost_component = reason is LeftOut.WEIGHTS and parse_entry(file) and home + slash not in stems
        is_wanted = reason is None and not (_is_document(path) or any(matches_file(each, path) for each in exclusions))
        return bool(is_lost_component) or is_wanted

    for name, paths in absent.items():
        if missed := list(filter(is_missed, paths)):
            raise lacking(folder, name, missed)
