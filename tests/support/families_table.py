"""Writes the manual's table of families against runtimes, from the families themselves."""

import re
from pathlib import Path

from weightcast.families.diffusion.denoiser import FAMILIES as DIFFUSION_FAMILIES
from weightcast.families.family import family_named, model_types
from weightcast.runtimes.llama_cpp.keys import Architecture, NeedsNewerBuild
from weightcast.runtimes.llama_cpp.towers import Tower
from weightcast.transforms.runtime import runtime_named

PAGE = Path(__file__).resolve().parents[2] / "docs/models.md"
DIFFUSION_PAGE = PAGE.with_name("diffusion.md")
RUNTIMES = {"transformers": "transformers", "vllm": "vLLM", "mlx": "MLX"}
HEADINGS = ("`model_type`", *RUNTIMES.values(), "llama.cpp", "Its vision part", "Rope scaling there")


def _architecture(layout):
    return f"`{layout.name}`" + "†" * any(isinstance(step, NeedsNewerBuild) for step in layout.steps)


def _cells(family):
    layouts = [each for each in family.layouts if isinstance(each, Architecture)]
    scalings = dict.fromkeys(kind for each in layouts for step in each.steps for kind in getattr(step, "types", ()))
    scalings.pop("default", None)
    return (
        *("Yes" if runtime_named(name).takes(family.model_type) else "" for name in RUNTIMES),
        "As its `text_config`" if family.around else " or ".join(dict.fromkeys(map(_architecture, layouts))),
        "Yes" if family.layout(Tower) else "",
        "" if family.around else ", ".join(scalings),
    )


def table():
    """Model types whose rows would be the same share one."""
    rows = {}
    for model_type in model_types():
        rows.setdefault(_cells(family_named(model_type)), []).append(f"`{model_type}`")
    lines = [HEADINGS, ["---"] * len(HEADINGS), *((", ".join(names), *cells) for cells, names in rows.items())]
    return _markdown(lines)


def diffusion_table():
    headings = ("Family", "In `inspect`", "diffusers' class", "GGUF's architecture")
    names = ((each.title, each.name, each.diffusers_class, each.gguf_architecture) for each in DIFFUSION_FAMILIES)
    rows = ((title, *(f"`{name}`" for name in others)) for title, *others in names)
    return _markdown([headings, ["---"] * len(headings), *rows])


def _markdown(lines):
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def with_table(page, table=table):
    return re.sub(r"(?m)(^\|.*\n)+", lambda _: table(), page, count=1)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
    DIFFUSION_PAGE.write_text(with_table(DIFFUSION_PAGE.read_text(), diffusion_table))
