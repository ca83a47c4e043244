"""The vision part of a model, which llama.cpp loads from a file of its own."""

from weightcast.models.config import Config
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext


def vision_part(model: Model, config: Config, context: PlanContext) -> Model | None:
    """No family describes its tower yet."""
    return None
