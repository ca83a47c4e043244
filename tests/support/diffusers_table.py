"""Generates convert/families/diffusion/kept_in_f32.tsv from the source of the installed diffusers."""

import ast
from importlib.util import find_spec
from pathlib import Path

TABLE = Path(__file__).parents[2] / "convert/families/diffusion/kept_in_f32.tsv"
_FIELD = "_keep_in_fp32_modules"


def _lists(source):
    for owner in ast.parse(source).body:
        for line in owner.body if isinstance(owner, ast.ClassDef) else ():
            if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == _FIELD:
                yield owner.name, ast.literal_eval(line.value)


def table():
    """Each line has a class, and the modules that it keeps in F32."""
    sources = (path.read_text() for path in Path(find_spec("diffusers").origin).parent.rglob("*.py"))
    found = (each for source in sources if f"{_FIELD} = [" in source for each in _lists(source))
    return "".join(sorted(f"{name}\t{' '.join(modules)}\n" for name, modules in found if modules))


if __name__ == "__main__":
    TABLE.write_text(table())
