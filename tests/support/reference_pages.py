"""Generates the manual's reference from the code. `make docs` writes it, and a test checks that it is current."""

import ast
import dataclasses
import inspect
import re
from textwrap import fill

import click

import weightcast
from support import ROOT
from weightcast.cli.commands import weightcast as command_group
from weightcast.common.reports import Report
from weightcast.compat import ztensor
from weightcast.families.diffusion.denoiser import FAMILIES as DIFFUSION_FAMILIES
from weightcast.families.family import family_named, model_types
from weightcast.formats.common import limits
from weightcast.runtimes.llama_cpp.keys import Architecture, NeedsNewerBuild
from weightcast.runtimes.llama_cpp.towers import Tower
from weightcast.transforms.runtime import runtime_named

FOLDER = ROOT / "docs/reference"
COMMANDS = ["convert", "inspect", "verify", "diff", "batch", "calibrate", "doctor"]
# Each class with members that users call, and those of its attributes that are public.
CLASSES = {
    weightcast.Checkpoint: "path format tensors metadata notes warnings",
    weightcast.CheckpointWriter: "",
    weightcast.Tensor: "name dtype shape strides tied_to block_type",
    weightcast.DType: "",
    weightcast.DTypeConverter: "",
}
PRIVATE_MEMBERS = {"component_size", "of_bytes", "owner", "role"}


def table(headings, rows):
    lines = (f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in row)} |\n" for row in (headings, *rows))
    return next(lines) + "|---" * len(headings) + "|\n" + "".join(lines)


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def paragraph(text):
    return fill(text, 120, break_long_words=False, break_on_hyphens=False) + "\n"


def family_cells(family):
    layouts = [each for each in family.layouts if isinstance(each, Architecture)]
    names = (f"`{each.name}`" + "†" * any(isinstance(step, NeedsNewerBuild) for step in each.steps) for each in layouts)
    scalings = dict.fromkeys(kind for each in layouts for step in each.steps for kind in getattr(step, "types", ()))
    scalings.pop("default", None)
    return (
        "yes" if runtime_named("mlx").takes(family.model_type) else "no",
        "as its `text_config`" if family.around else ", ".join(dict.fromkeys(names)),
        "" if family.around else ", ".join(scalings),
    )


def families():
    """Model types whose rows would be the same share one."""
    rows = {}
    for name in model_types():
        family = family_named(name)
        marks = "‡" * bool(family.layout(Tower)) + "§" * (not runtime_named("vllm").takes(name))
        rows.setdefault(family_cells(family), []).append(f"`{name}`{marks}")
    headings = "`model_type`", "MLX", "llama.cpp", "Rope scaling in llama.cpp"
    return table(headings, ((", ".join(names), *cells) for cells, names in rows.items()))


def denoisers():
    rows = ((each.title, f"`{each.diffusers_class}`", f"`{each.gguf_architecture}`") for each in DIFFUSION_FAMILIES)
    return table(("Family", "diffusers' class", "GGUF's architecture"), rows)


def limit_table():
    found = [each for each in vars(limits).values() if isinstance(each, limits.Limit)]
    return table(
        ("Subject", "Limit"), ((each.subject[0].upper() + each.subject[1:], f"{each.most:,}") for each in found)
    )


def options_of(name):
    """Each option's usage with its meaning, in the order of `--help`."""
    command = command_group.commands[name]
    context = click.Context(command, terminal_width=1000)
    rows = re.findall(r"(?m)^  (-\S+(?: \S+)?)\s\s+(\S.*)", command.get_help(context))
    return {usage: " ".join(meaning.split()) for usage, meaning in rows if "--help" not in usage}


def keywords_of(name):
    """Those that a function shares with its command, or with `convert` if it has none."""
    command = command_group.commands[name if name in COMMANDS else "convert"]
    return {each.name for each in command.get_params(click.Context(command))}


def commands():
    """An option is explained under the first command that has it."""
    sections, explained = [], set()
    for name in COMMANDS:
        command, options = command_group.commands[name], options_of(name)
        usage = " ".join(("weightcast", name, *command.collect_usage_pieces(click.Context(command))[1:]))
        text = f"## {name}\n\n" + paragraph(f"`{usage}`: {summary(command.help)}")
        if own := [
            (f"`{option}`", meaning) for option, meaning in options.items() if (option, meaning) not in explained
        ]:
            text += "\n" + table(("Option", "Meaning"), own)
        if shared := [re.search(r"--[\w-]+", each[0])[0] for each in options.items() if each in explained]:
            text += "\n" + paragraph(f"As above: {code(shared)}.")
        explained |= options.items()
        sections.append(text)
    return "\n".join(sections)


def summary(docstring):
    return " ".join(inspect.cleandoc(docstring or "").partition("\n\n")[0].split())


def parsed(definition):
    [tree] = ast.parse(inspect.getsource(definition)).body
    return tree


def call(function, options, prefix=""):
    """The row of a function's syntax tree. torch need not be installed for that."""
    arguments = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
    arguments += [f"*{function.args.vararg.arg}"] if function.args.vararg else []
    keywords = [f"{each.arg}=" for each in function.args.kwonlyargs if each.arg not in options]
    rest = ["..."] * (len(keywords) < len(function.args.kwonlyargs))
    return f"`{prefix}{function.name}({', '.join(arguments + keywords + rest)})`", summary(ast.get_docstring(function))


def class_section(kind, attributes):
    members = [each for each in parsed(kind).body if isinstance(each, ast.FunctionDef)]
    members = [each for each in members if each.name[0] != "_" and each.name not in PRIVATE_MEMBERS]
    methods = [each for each in members if callable(getattr(kind, each.name)) and ast.get_docstring(each)]
    others = attributes.split() + [each.name for each in members if each not in methods]
    text = f"### {kind.__name__}\n\n" + paragraph(
        summary(kind.__doc__) + f" Further members: {code(others)}." * bool(others)
    )
    return text + ("\n" + table(("Method", "Meaning"), (call(each, ()) for each in methods)) if methods else "")


def report_row(kind):
    """A comment before a field explains its key."""
    comments = re.findall(r"(?m)((?:^    # .*\n)+)    (\w+):", inspect.getsource(kind))
    meanings = {name: " ".join(comment.replace("# ", "").split()) for comment, name in comments}
    keys = [each.name for each in dataclasses.fields(kind)]
    plain = code(key for key in keys if key not in meanings)
    explained = "".join(f"<br>`{key}`: {meanings[key]}" for key in keys if key in meanings)
    return f"`{kind.__name__}`<br>{summary(kind.__doc__)}", plain + explained


def api():
    public = [getattr(weightcast, name) for name in sorted(weightcast.__all__)]
    functions = [call(parsed(each), keywords_of(each.__name__)) for each in public if inspect.isfunction(each)]
    for_torch = ast.parse((ROOT / "convert/torch/__init__.py").read_text()).body
    for_torch = [each for each in for_torch if isinstance(each, ast.FunctionDef) and each.name[0] != "_"]
    functions += [call(each, keywords_of(each.name), "weightcast.torch.") for each in for_torch]
    reports = [each for each in public if inspect.isclass(each) and issubclass(each, Report | weightcast.Remark)]
    sections = (
        "## Functions\n\n" + table(("Function", "Meaning"), functions),
        "## Classes\n",
        *(class_section(*each) for each in CLASSES.items()),
        "### weightcast.compat.ztensor\n\n" + paragraph(f"{summary(ztensor.__doc__)} Names: {code(ztensor.__all__)}."),
        "## Report keys\n\n" + table(("Report", "Keys"), map(report_row, reports)),
    )
    return "\n".join(sections)


def with_tables(page, tables):
    """Each of `tables` replaces the first table that follows its heading."""
    for heading, text in tables.items():
        page = re.sub(
            rf"(?ms)(^#+ {heading}\n.*?)(?:^\|[^\n]*\n)+", lambda found, text=text: found[1] + text, page, count=1
        )
    return page


def pages():
    """The current text of each page, by its path. Only what comes before the first section is written by hand."""
    old = {path.stem: path.read_text() for path in FOLDER.glob("*.md")}
    new = {
        "models": with_tables(old["models"], {"Models": families(), "Diffusion models": denoisers()}),
        "formats": with_tables(old["formats"], {"Limits": limit_table()}),
        "commands": old["commands"].partition("## ")[0] + commands(),
        "api": old["api"].partition("## ")[0] + api(),
    }
    return {FOLDER / f"{name}.md": text for name, text in new.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
