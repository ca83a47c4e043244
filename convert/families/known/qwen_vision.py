"""What Qwen's models for pictures share: a rope that takes a position's time, height and width, and their towers."""

from typing import Any

from weightcast.families.settings import Settings
from weightcast.formats.gguf.metadata import I32, Array
from weightcast.runtimes.llama_cpp.keys import Description, Keys
from weightcast.runtimes.llama_cpp.rope import Rope

SECTIONS_KEY, _SECTIONS = "rope.dimension_sections", "mrope_section"
SPELLINGS = {r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "model."}
TOWER_NAMES = r"^(model\.)?visual\."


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


def _are_three_counts(values: object) -> bool:
    return isinstance(values, list) and len(values) == 3 and all(isinstance(each, int) and each >= 0 for each in values)
