"""`calibrate`: run a sample through a model, and write what its matrices saw as an importance matrix.

Only this package imports transformers. This module imports neither that nor torch, so that the command's help is quick
and a missing extra gets its remedy.
"""

import threading
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightcast.common import extras, stopping
from weightcast.common.arguments import DestinationLike, PathLike, Paths
from weightcast.common.logs import log_remarks
from weightcast.common.options import NUMBER, PATH, TEXT, flag, from_keywords, option
from weightcast.common.reports import Report, remark_fields
from weightcast.formats.common.errors import OptionError, explaining_shortages, located
from weightcast.formats.common.remarks import Remark
from weightcast.models.open import OpeningOptions, Source
from weightcast.places import place_at
from weightcast.places.base import Place

if TYPE_CHECKING:
    from weightcast.engine.pipeline import Progress

TOKENS, WINDOW = 65_536, 512
_LEAST_WINDOW = 2


@dataclass(frozen=True, eq=False)
class Calibration(OpeningOptions):
    """The options of `calibrate`."""

    tokens: int | None = option(NUMBER, "N", f"The most tokens to take from TEXT.  [default: {TOKENS}]")
    window: int | None = option(NUMBER, "N", f"How many tokens the model sees at once.  [default: {WINDOW}]")
    device: str | None = option(TEXT, "NAME", "Where the model runs, such as cpu or cuda:1.  [default: a GPU, if any]")
    overwrite: bool = flag("Replace OUTPUT if it exists.")
    threads: int | None = option(NUMBER, "N", "How many threads compute on the CPU.  [default: one a core]")
    scratch_dir: str | None = option(PATH, "FOLDER", "Where a model is put that must be fetched or converted first.")


@dataclass(frozen=True)
class CalibrationReport(Report):
    """What `calibrate` ran, and what it wrote."""

    model: str
    output: str
    device: str
    tokens: int
    windows: int
    # How many tokens were also run backwards, for gradients.
    gradient_tokens: int
    # How many matrices and stacks of experts the file describes.
    matrices: int
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    remarks: tuple[Remark, ...]


def calibrate(
    model: PathLike,
    text: PathLike,
    output: DestinationLike,
    *,
    variant: str | None = None,
    base: Paths = None,
    tokens: int | None = None,
    window: int | None = None,
    device: str | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    scratch_dir: PathLike | None = None,
    progress: "Progress | None" = None,
    cancel: threading.Event | None = None,
) -> CalibrationReport:
    """Run `text` through `model`, and write an importance matrix for `convert`'s `imatrix` and for llama-quantize.

    `text` is a file of plain text, or of chats in JSON Lines. `progress` is given tokens, and not bytes. The file
    appears only when it is whole. This needs the `calibrate` extra.

    Plain text is UTF-8 or UTF-16. A record of JSON Lines, or of a JSON list, has `text`, `messages` or ShareGPT's
    `conversations`. A chat goes through the model's chat template, with its tools and without its pictures. Each record
    begins a window of its own, and of a long text, windows from all over it are taken. The seeds are fixed, so one
    machine gives the same file again. The file holds no path, and nothing of the text.

    The model must generate text, and be of a family that is written for llama.cpp. Only its language part is run,
    without speculative heads, and never with code of its own. Anything but a local folder of dense safetensors is first
    converted into `scratch_dir`, or else into the temporary folder, which needs room for it.

    The whole model is held on one device, with one window's activations, so a shorter `window` needs less memory. A
    16-bit model runs in BF16, except on a CPU without instructions for that, where it takes twice the memory in F32.
    """
    options = from_keywords(Calibration, locals())
    if min(options.tokens or TOKENS, options.window or WINDOW) < _LEAST_WINDOW:
        raise OptionError(f"--tokens and --window must be at least {_LEAST_WINDOW}")
    for module in extras.EXTRAS["calibrate"].modules:
        extras.require("calibrate", module)
    from weightcast.api.create import create
    from weightcast.calibration import matrix
    from weightcast.calibration.samples import read_sample
    from weightcast.formats.gguf.imatrix import FORMAT
    from weightcast.transforms.driver import Driver

    place = place_at(model)
    with stopping.cancellable(cancel), explaining_shortages(), located(path=place.path):
        with closing(Driver(model, options.variant, options.base).source) as source:
            # What can be refused at once comes before the slow imports.
            _ensure_own_file(place_at(output, writing=True), source, place_at(text))
            create(output, to=FORMAT, overwrite=overwrite).discard()
            sample = read_sample(place_at(text), options.tokens or TOKENS)
            from weightcast.calibration.loading import Subject
            from weightcast.calibration.recording import record

            subject = Subject(source, options.base, options.device, options.threads, options.scratch_dir)
        with closing(subject):
            windows = sample.windows(subject.tokenizer(), min(options.window or WINDOW, subject.context_length))
            network = subject.network()
            matrix.ensure_placed({name: each.shape for name, each in network.state_dict().items()}, subject.config)
            recording = record(network, windows, progress)
        entries = matrix.entries(recording.figures, subject.config)
        with create(output, to=FORMAT, overwrite=overwrite, metadata=matrix.keys(windows)) as writer:
            for name, array in matrix.tensors(entries):
                writer.add_tensor(name, array)
    count = sum(map(len, windows))
    log_remarks(remarks := list(matrix.remarks(entries, count, options.tokens or TOKENS)))
    return CalibrationReport(
        model=place.path,
        output=writer.path,
        device=str(subject.device),
        tokens=count,
        windows=len(windows),
        gradient_tokens=recording.gradient_tokens,
        matrices=len(entries),
        **remark_fields(remarks),
    )


def _ensure_own_file(output: Place, source: Source, text: Place) -> None:
    if not output.is_stream and (output.is_marked_as_folder() or output.is_folder()):
        raise OptionError("the output is a folder", "Name a file, such as model.imatrix.gguf.", path=output.path)
    weights = (each.folder.child(file) for each in (source, *source.behind) for file in each.weight_files())
    if any(map(output.holds, (text, *weights))):
        raise OptionError("the output would replace an input", "Give it another name.", path=output.path)
