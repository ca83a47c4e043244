"""Convert model checkpoints between formats and dtypes. This module is the whole public surface."""

from typing import TYPE_CHECKING

from weightcast.formats import lazy

if TYPE_CHECKING:
    from weightcast.batches.running import batch as batch
    from weightcast.checkpoint import Checkpoint as Checkpoint
    from weightcast.checkpoint import open as open
    from weightcast.comparison.compare import diff as diff
    from weightcast.conversion import convert as convert
    from weightcast.creation import CheckpointWriter as CheckpointWriter
    from weightcast.creation import create as create
    from weightcast.diagnosis import doctor as doctor
    from weightcast.formats.dtypes.converter import DTypeConverter as DTypeConverter
    from weightcast.formats.dtypes.table import DType as DType
    from weightcast.formats.errors import CancelledError as CancelledError
    from weightcast.formats.errors import CastOverflowError as CastOverflowError
    from weightcast.formats.errors import DamagedError as DamagedError
    from weightcast.formats.errors import DestinationExistsError as DestinationExistsError
    from weightcast.formats.errors import Error as Error
    from weightcast.formats.errors import FileAccessError as FileAccessError
    from weightcast.formats.errors import MissingTensorError as MissingTensorError
    from weightcast.formats.errors import OptionError as OptionError
    from weightcast.formats.errors import UnsupportedError as UnsupportedError
    from weightcast.formats.tensor import Tensor as Tensor
    from weightcast.inspection import inspect as inspect
    from weightcast.verification import verify as verify

__version__ = "0.1.0"

_HOMES = {
    "convert": "conversion",
    "create": "creation",
    "batch": "batches.running",
    "diff": "comparison.compare",
    "doctor": "diagnosis",
    "inspect": "inspection",
    "open": "checkpoint",
    "verify": "verification",
    "Checkpoint": "checkpoint",
    "CheckpointWriter": "creation",
    "DType": "formats.dtypes.table",
    "DTypeConverter": "formats.dtypes.converter",
    "Tensor": "formats.tensor",
    "Error": "formats.errors",
    "CancelledError": "formats.errors",
    "CastOverflowError": "formats.errors",
    "DamagedError": "formats.errors",
    "DestinationExistsError": "formats.errors",
    "FileAccessError": "formats.errors",
    "MissingTensorError": "formats.errors",
    "OptionError": "formats.errors",
    "UnsupportedError": "formats.errors",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    __getattr__, __dir__ = lazy.exports(__name__, _HOMES)
