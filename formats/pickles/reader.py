"""Reads a pickle that stands alone. Its arrays and storages stay in the file, so its size does not matter.

Protocol 0 is the exception: it escapes binary data, which must then be held in memory.
"""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

from weightcast.formats.common.errors import UnknownFormatError, UnsupportedError, located
from weightcast.formats.common.remarks import Remark, warning
from weightcast.formats.common.wording import byte_size, listed, printable
from weightcast.formats.containers import gzip
from weightcast.formats.containers.tar import inside
from weightcast.formats.core.reader import HEAD_BYTES, Claim, Folder, FolderReader, Index, Reader
from weightcast.formats.io.byte_source import ByteSource, trailing_bytes, truncated
from weightcast.formats.pickles import dialects
from weightcast.formats.pickles.dialects import LOAD_FROM_BYTES, EmbeddedStorages
from weightcast.formats.pytorch import unpickler
from weightcast.formats.pytorch.arguments import is_storage
from weightcast.formats.pytorch.index import Graph, build_index
from weightcast.formats.pytorch.legacy_reader import LegacyReader
from weightcast.formats.pytorch.other_zips import CHECKPOINT_SUFFIXES, MAIN_PICKLE
from weightcast.formats.pytorch.pickle_budget import Budget
from weightcast.formats.pytorch.unpickler import Call, Dialect, Pickle
from weightcast.formats.pytorch.zip_reader import parse_unzipped

# Protocols 0 and 1 have no header, so they are known by a dict, a list or a class that is then put in the memo.
_BEGINNING = re.compile(rb"\x80[\x02-\x05]|\(*(\([dl]|[}\]]|c[\w.]+\n[\w.]+\n)(p[01]\n|q[\0\1])")
# The most that a pickled storage takes beside its data.
_FRAMING_BYTES = 512
# Random generators pickle a few kB of state.
_SMALL_DATA_BYTES = 64 << 10


class PickleReader(Reader):
    def recognises(self, head: bytes) -> bool:
        head = gzip.inflated_head(head)
        return bool(_BEGINNING.match(head)) and not LegacyReader().recognises(head)

    def parse(self, source: ByteSource) -> Index:
        # joblib can compress the whole file.
        plain = gzip.inflated(source)
        with nullcontext() if plain is source else inside("the pickle in it"):
            return _parse(plain)


class _Libraries(Dialect):
    """Understands what torch, joblib and Paddle put into a pickle. One pickle may have several of them."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self.budget = Budget(source.stored_size)
        self.embedded = EmbeddedStorages(self.budget)
        self.is_joblib = self.is_paddle = self._is_nested = False

    def called(self, call: Call) -> object:
        if call.name == LOAD_FROM_BYTES and call.arguments:
            return self.embedded.reference_to(call.arguments[0])
        if call.name.startswith("builtins.") and (tensor := dialects.unwrapped(call)):
            self.is_paddle = True
            return tensor
        return call

    def built(self, call: Call, offset: int) -> tuple[object, int]:
        if self._is_nested or not dialects.is_wrapper(call):
            return call, offset
        self.is_joblib = True
        return dialects.read_array(call, self._source, offset, self._read_nested)

    def _read_nested(self, offset: int) -> Pickle:
        """joblib leaves an array of objects to the standard pickler, so no wrappers can be inside it."""
        self._is_nested = True
        pickle = unpickler.read(self._source, offset, self.budget, self)
        self._is_nested = False
        return pickle


def _parse(source: ByteSource) -> Index:
    libraries = _Libraries(source)
    try:
        pickle = unpickler.read(source, 0, libraries.budget, libraries)
    except unpickler.UnfinishedPickleError:
        raise truncated(source, None) from None
    _ensure_nothing_follows(source, pickle.end)
    if any(map(is_storage, pickle.persistents)):
        return parse_unzipped(source, pickle, libraries.budget)
    is_paddle = dialects.mark_state_dict(pickle.root, source.path) or libraries.is_paddle
    index = build_index("joblib" if libraries.is_joblib else "pickle", [Graph(pickle, libraries.embedded.storages)])
    if not index.tensors:
        classes = f", only objects of {listed(pickle.names)}" if pickle.names else ""
        raise UnknownFormatError(
            f"this is a plain pickle with no torch tensors or numpy arrays in it{classes}",
            "Pass the file that has the weights, or have the program that made it save them with numpy.savez.",
        )
    index = replace(index, warnings=[*index.warnings, *_describe_unread_data(index, pickle)])
    return dialects.finish_index(index, pickle.root) if is_paddle else index


def _describe_unread_data(index: Index, pickle: Pickle) -> Iterator[Remark]:
    """Another library may pickle its tensors as bytes, which would otherwise pass for one of the other values."""
    storages = {*index.other_storages, *(each for tensor in index.tensors for each in tensor.values.find_storages())}
    unread = pickle.span_bytes - sum(storage.stored_size + _FRAMING_BYTES for storage in storages)
    if unread > max(pickle.span_bytes // 100, _SMALL_DATA_BYTES):
        yield warning(
            "data-left-out",
            f"About {byte_size(unread)} of the pickle is binary data that is neither a torch tensor nor a numpy "
            "array of numbers, and was left out. `weightcast inspect` lists the classes that it may belong to.",
        )


def _ensure_nothing_follows(source: ByteSource, end: int) -> None:
    rest = source.read(end, min(source.size - end, HEAD_BYTES))
    if _BEGINNING.match(rest):
        raise UnsupportedError(
            "this file holds several pickles in a row, and nothing names them",
            "Have the program that made it save them as one dict.",
        )
    if rest:
        raise trailing_bytes(source, end)


# What torch.save and TorchScript put beside the pickle.
_MEMBER = re.compile(
    r"(data|constants|code|\.data|extra)/.+|(constants|traced_inputs)\.pkl|byteorder|version|\.format_version"
    r"|\.storage_alignment"
)


class UnzippedFolderReader(FolderReader):
    """Finds an unzipped `.pt` in a folder, at any depth."""

    def claim(self, folder: Folder) -> Claim | None:
        """The first of the claim's files is the pickle. Several pickles are all claimed, for `parse` to refuse."""
        files = set(folder.files)
        # An ordinary checkpoint at the top is the better choice: it may be the original, with its checksums.
        if any("/" not in file and file.endswith(CHECKPOINT_SUFFIXES) and not file.endswith(".bin") for file in files):
            return None
        homes = [file.removesuffix(MAIN_PICKLE) for file in folder.files if file.rpartition("/")[2] == MAIN_PICKLE]
        # Datasets are often called data.pkl too.
        homes = [home for home in homes if files & {f"{home}version", f"{home}.data/version", f"{home}data/0"}]
        if not homes:
            return None
        members = [
            file for file in folder.files if file.startswith(homes[0]) and _MEMBER.fullmatch(file, len(homes[0]))
        ]
        return Claim((*(home + MAIN_PICKLE for home in homes), *(members if len(homes) == 1 else ())))

    def parse(self, folder: Folder, claim: Claim) -> Index:
        pickles = [file for file in claim.files if file.rpartition("/")[2] == MAIN_PICKLE]
        if pickles == list(claim.files) and len(pickles) > 1:
            raise UnsupportedError(
                f"the folder holds several unzipped checkpoints: {listed(pickles)}",
                f"Name the one to read, such as '{printable(folder.path_of(pickles[0]))}'.",
            )
        with located(path=folder.path_of(claim.files[0])):
            return PickleReader().parse(folder.open(claim.files[0]))
