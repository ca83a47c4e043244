"""Convert model checkpoints between formats and dtypes. This module is the whole public surface."""

from typing import TYPE_CHECKING

from weightcast.formats.common import lazy

if TYPE_CHECKING:
    from weightcast.api.checkpoint import Checkpoint as Checkpoint
    from weightcast.api.checkpoint import open as open
    from weightcast.api.convert import convert as convert
    from weightcast.api.create import CheckpointWriter as CheckpointWriter
    from weightcast.api.create import create as create
    from weightcast.api.diff import DiffReport as DiffReport
    from weightcast.api.diff import ShapeChange as ShapeChange
    from weightcast.api.diff import TensorDifference as TensorDifference
    from weightcast.api.diff import diff as diff
    from weightcast.api.diff.side_files import FileDifference as FileDifference
    from weightcast.api.doctor import DoctorReport as DoctorReport
    from weightcast.api.doctor import ExtraStatus as ExtraStatus
    from weightcast.api.doctor import PluginStatus as PluginStatus
    from weightcast.api.doctor import doctor as doctor
    from weightcast.api.inspect import DTypeTotal as DTypeTotal
    from weightcast.api.inspect import InspectedComponent as InspectedComponent
    from weightcast.api.inspect import InspectedTensor as InspectedTensor
    from weightcast.api.inspect import InspectionReport as InspectionReport
    from weightcast.api.inspect import inspect as inspect
    from weightcast.api.verify import VerificationReport as VerificationReport
    from weightcast.api.verify import verify as verify
    from weightcast.batches.running import BatchReport as BatchReport
    from weightcast.batches.running import batch as batch
    from weightcast.batches.tasks import JobResult as JobResult
    from weightcast.calibration import CalibrationReport as CalibrationReport
    from weightcast.calibration import calibrate as calibrate
    from weightcast.common.globs import PatternCount as PatternCount
    from weightcast.engine.statistics import Statistics as Statistics
    from weightcast.execution.report import ConversionReport as ConversionReport
    from weightcast.execution.report import ConvertedTensor as ConvertedTensor
    from weightcast.execution.report import WrittenFile as WrittenFile
    from weightcast.formats.common.errors import CancelledError as CancelledError
    from weightcast.formats.common.errors import CastOverflowError as CastOverflowError
    from weightcast.formats.common.errors import DamagedError as DamagedError
    from weightcast.formats.common.errors import DestinationExistsError as DestinationExistsError
    from weightcast.formats.common.errors import Error as Error
    from weightcast.formats.common.errors import FileAccessError as FileAccessError
    from weightcast.formats.common.errors import MissingTensorError as MissingTensorError
    from weightcast.formats.common.errors import OptionError as OptionError
    from weightcast.formats.common.errors import UnsupportedError as UnsupportedError
    from weightcast.formats.common.remarks import Remark as Remark
    from weightcast.formats.core.algebra import concatenate as concatenate
    from weightcast.formats.core.algebra import split as split
    from weightcast.formats.core.algebra import stack as stack
    from weightcast.formats.core.tensor import Tensor as Tensor
    from weightcast.formats.dtypes.converter import DTypeConverter as DTypeConverter
    from weightcast.formats.dtypes.dtype import DType as DType

__version__ = "0.2.0"

_NAMES_BY_MODULE = {
    "api.checkpoint": "open Checkpoint",
    "api.convert": "convert",
    "api.create": "create CheckpointWriter",
    "api.diff": "diff DiffReport ShapeChange TensorDifference",
    "api.diff.side_files": "FileDifference",
    "api.doctor": "doctor DoctorReport ExtraStatus PluginStatus",
    "api.inspect": "inspect DTypeTotal InspectedComponent InspectedTensor InspectionReport",
    "api.verify": "verify VerificationReport",
    "batches.running": "batch BatchReport",
    "batches.tasks": "JobResult",
    "calibration": "calibrate CalibrationReport",
    "common.globs": "PatternCount",
    "engine.statistics": "Statistics",
    "execution.report": "ConversionReport ConvertedTensor WrittenFile",
    "formats.common.errors": (
        "Error CancelledError CastOverflowError DamagedError "
        "DestinationExistsError FileAccessError MissingTensorError OptionError UnsupportedError"
    ),
    "formats.common.remarks": "Remark",
    "formats.core.algebra": "concatenate split stack",
    "formats.core.tensor": "Tensor",
    "formats.dtypes.converter": "DTypeConverter",
    "formats.dtypes.dtype": "DType",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    __getattr__, __dir__ = lazy.exports(__name__, _HOMES)
