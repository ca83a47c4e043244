"""The fuzzing targets for what a diffusion model says of itself: its tensors' names, and ComfyUI's marks."""

import json
import re
from types import SimpleNamespace

from support.fuzzing_side_files import Text
from weightcast.families.diffusion import configs
from weightcast.families.diffusion.denoiser import candidates
from weightcast.families.family import Spec
from weightcast.families.inventory import blanks
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.streaming.values import Constant
from weightcast.models.model import Model
from weightcast.places.local import LocalPlace
from weightcast.transforms.dequantize.comfyui import find_comfyui
from weightcast.transforms.dequantize.survey import Survey
from weightcast.transforms.ema import averages_in
from weightcast.transforms.quantization.comfyui import LAYERS_KEY


class Names(Text):
    """Each line has a tensor's name and its lengths."""

    def parse(self):
        lines = (line.partition(" ") for line in self.data.decode(errors="replace").splitlines())
        specs = [Spec(name, tuple(map(int, re.findall("[0-9]{1,3}", rest)[:5])), None) for name, _, rest in lines]
        tensors = {each.name: each for each in blanks(specs)}
        fields = [(each.fits, configs.untold_fields(each)) for each in candidates(tensors)]
        return averages_in(tensors) or fields


def name_seeds():
    firsts = ("time_embed.0", "time_in.in_layer", "t_embedder.mlp.0", "time_embedding.0")
    averaged = "\n".join(f"model.a.{each} 4\nmodel_ema.a{each} 4" for each in "xyz")
    return [f"{name}.weight 4 4\nblocks.0.bias 4".encode() for name in firsts] + [averaged.encode()]


class Marks(Text):
    """The text is both the mark of one layer, and the header that may list another."""

    def parse(self):
        parts = [("weight", DType.I8, (4, 16), bytes(64)), ("weight_scale", DType.F32, (), bytes(4))]
        stored = [(f"{layer}.{name}", *rest) for layer in "xy" for name, *rest in parts]
        stored.append(("x.comfy_quant", DType.U8, (len(self.data),), self.data))
        tensors = {
            name: Tensor(name, dtype, shape, dense_strides(shape), Constant(data))
            for name, dtype, shape, data in stored
        }
        model = Model(tensors, {LAYERS_KEY: self.data.decode(errors="replace")}, None, LocalPlace(""), config={})
        survey = Survey(model, SimpleNamespace(source=SimpleNamespace(is_model_folder=True)))
        find_comfyui(survey)
        return [layer.decode() for layer in survey.layers.values()]


def mark_seeds():
    settings = {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 16}}
    return [json.dumps(settings | {"layers": {"y": settings}}).encode()]


TARGETS = {"denoiser-names": (name_seeds, Names), "comfyui-marks": (mark_seeds, Marks)}
