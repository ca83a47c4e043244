"""Every transform, in the order in which they run."""

from weightcast.transforms.base import Transform
from weightcast.transforms.cast import Cast
from weightcast.transforms.dequantize import Dequantize
from weightcast.transforms.fitting import CheckAgainstConfig, FitToConfig
from weightcast.transforms.merge import Merge
from weightcast.transforms.merge.fp8_bases import KeepUpdates
from weightcast.transforms.metadata import EditMetadata
from weightcast.transforms.quantization.quantize import Quantize
from weightcast.transforms.rename import Rename
from weightcast.transforms.runtime import EncodeBlocks, LayOut, RestoreLayout
from weightcast.transforms.select import Select
from weightcast.transforms.side_files import SideFiles
from weightcast.transforms.side_files.keep_private import KeepFilesPrivate, KeepMetadataPrivate
from weightcast.transforms.ties import Ties
from weightcast.transforms.tuning import MarkImportance, RecordTuning, Tune
from weightcast.transforms.whole_model import WholeModel
from weightcast.transforms.wrappers import WarnOfWrappers

TRANSFORMS: tuple[type[Transform], ...] = (
    Select,
    WholeModel,
    SideFiles,
    Dequantize,
    Merge,
    RestoreLayout,
    Rename,
    FitToConfig,
    WarnOfWrappers,
    CheckAgainstConfig,
    KeepFilesPrivate,
    Tune,
    LayOut,
    Cast,
    KeepUpdates,
    MarkImportance,
    Quantize,
    EncodeBlocks,
    RecordTuning,
    Ties,
    EditMetadata,
    KeepMetadataPrivate,
)
