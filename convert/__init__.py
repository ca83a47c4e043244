"""Convert model checkpoints between formats and dtypes. This module is the whole public surface.

Each name is imported at its first use: for a small job, loading all of them would take longer than the job.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weightcast.checkpoint import Checkpoint as Checkpoint
    from weightcast.checkpoint import open as open
    from weightcast.conversion import convert as convert
    from weightcast.creation import CheckpointWriter as CheckpointWriter
    from weightcast.creation import create as create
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

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
