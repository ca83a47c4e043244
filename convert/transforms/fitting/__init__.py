"""Makes the weights and the config that the output carries fit one another, or refuses them.

The code behind these transforms is imported only where there is such a config.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from weightcast.models.config import CONFIG_NAME
from weightcast.models.file_names import ADAPTER_STEM
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.runtime import copies_side_files, must_suit, runtime_of, source_layout, takes_side_files
from weightcast.transforms.select import Scope
from weightcast.transforms.whole_model import AllowsPartial


class FitToConfig(Scope):
    """Mends what has only one right answer: wrappers' names, transformers' layout in memory, and a stale vocab_size."""

    needs_output = True

    def apply(self, model: Model, context: PlanContext) -> Model:
        if not (takes_side_files(context) and _carries_config(model)):
            return model
        from weightcast.transforms.fitting import for_vllm, mends

        model = model if self.all else mends.unwrapped(model, context)
        # The rules of a runtime with a layout of its own take the experts in either form.
        model = mends.as_published(model, context) if copies_side_files(context) else model
        model = for_vllm.as_vllm_loads(model, context) if must_suit("vllm", context) else model
        return mends.with_vocabulary_size(model, context)


@dataclass(frozen=True, eq=False)
class CheckAgainstConfig(Scope, AllowsPartial):
    """It changes nothing. A runtime with a layout of its own makes a stricter check, as it takes each tensor."""

    needs_output = True
    leaves_tensors_alone = True

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        if copies_side_files(context) and not self.allow_partial:
            for model in filter(_carries_config, models):
                from weightcast.transforms.fitting.verdict import judge

                judge(model, context, keeps_names=self.all)
        for model in models:
            if model.files_from:
                from weightcast.models.tokenizers.vocabularies import ensure_lent_vocabulary_fits

                ensure_lent_vocabulary_fits(
                    model, model.files_from, runtime_of(model.index.format).embedded_tokens(model)
                )
        return models


def _carries_config(model: Model) -> bool:
    """A model in a runtime's own layout follows its own settings, and an adapter is not meant to be whole."""
    has_file = model.config is not None and model.folder + CONFIG_NAME in model.files
    return has_file and model.stem != ADAPTER_STEM and source_layout(model) is None
