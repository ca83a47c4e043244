"""The rope of Qwen's models for pictures, in which a position has a time, a height and a width."""

from typing import Any

from weightcast.families.family import Fields
from weightcast.families.settings import Settings
from weightcast.formats.gguf.metadata import I32, Array
from weightcast.runtimes.llama_cpp.keys import Description, Keys, computes_otherwise
from weightcast.runtimes.llama_cpp.settings.description import describe
from weightcast.runtimes.llama_cpp.settings.rope import Rope

SECTIONS_KEY, _SECTIONS = "rope.dimension_sections", "mrope_section"
# In radians for each token. Across a picture that is a hundred tokens wide, this is below the rounding of BF16.
_NEGLIGIBLE_FREQUENCY = 1e-5


class SectionedRope(Rope):
    """The frequencies come in three runs, for a picture's time, height and width. For text, those are the same."""

    def further_keys(self, rope: Settings, description: Description) -> None:
        super().further_keys(rope, description)
        sections = self.sections(rope, description.keys["rope.dimension_count"] // 2)
        description.keys[SECTIONS_KEY] = Array(I32, [*sections, 0])

    def sections(self, rope: Settings, frequencies: int) -> list[int]:
        sections = rope.get(_SECTIONS, [16, 24, 24])
        if not _are_three_counts(sections) or sum(sections) != frequencies:
            raise rope.invalid(_SECTIONS, f"a list of three whole numbers that add up to {frequencies}")
        return list(sections)

    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        super().further_fields(keys, config)
        sections = keys.get(SECTIONS_KEY)
        if not (isinstance(sections, list) and _are_three_counts(sections[:3])):
            raise keys.invalid(SECTIONS_KEY, "a list of whole numbers")


class InterleavedRope(SectionedRope):
    """The frequencies take turns among time, height and width.

    Once a section is used up, transformers gives its turns to time, and llama.cpp does not rotate them at all, which
    is wrong for long texts too. So the file always has even sections.
    """

    def sections(self, rope: Settings, frequencies: int) -> list[int]:
        for name in (_SECTIONS, "mrope_interleaved"):
            rope.get(name)
        return [len(range(axis, frequencies, 3)) for axis in range(3)]


def ensure_sections_suit_pictures(usual: list[int], text: Fields) -> None:
    """Even sections may give height and width some frequencies of time. Only for the slowest is that harmless."""
    keys = describe(text).keys
    rope = text.within("rope_scaling" if text.get("rope_scaling") else "rope_parameters")
    if not _are_three_counts(sections := rope.get(_SECTIONS, usual)):
        raise rope.invalid(_SECTIONS, "a list of three whole numbers")
    first_wrong = min(3 * sections[axis] + axis for axis in (1, 2)) / sum(keys[SECTIONS_KEY])
    if first_wrong < 1 and keys["rope.freq_base"] ** -first_wrong > _NEGLIGIBLE_FREQUENCY:
        raise computes_otherwise(rope, _SECTIONS, "needs even sections")


def _are_three_counts(values: object) -> bool:
    return isinstance(values, list) and len(values) == 3 and all(isinstance(each, int) and each >= 0 for each in values)
