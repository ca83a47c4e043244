"""Finds an unzipped `.pt` in a folder, at any depth."""

import re

from weightcast.formats.common.errors import UnsupportedError, located
from weightcast.formats.common.wording import listed, printable
from weightcast.formats.core.folder import Claim, Folder, FolderReader
from weightcast.formats.core.reader import Index
from weightcast.formats.pickles.reader import PickleReader
from weightcast.formats.pytorch.other_zips import CHECKPOINT_SUFFIXES, MAIN_PICKLE

# What torch.save and TorchScript put beside the pickle.
_MEMBER = re.compile(
    r"(data|constants|code|\.data|extra)/.+|(constants|traced_inputs)\.pkl|byteorder|version|\.format_version"
    r"|\.storage_alignment"
)


class UnzippedFolderReader(FolderReader):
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
