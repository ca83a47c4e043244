"""The manual is current and whole. tests/interop/test_manual.py runs the examples of its guides."""

import ast
import re
import sys
from pathlib import Path
from typing import get_args

import pytest

import weightcast
import weightcast.formats
from support import GOLDEN, ROOT, listing, reference_pages, run
from support.manual import EXAMPLES, GUIDES, PAGES, is_shown, run_examples
from weightcast.formats.common.remarks import Code


def test_the_generated_pages_are_current():
    assert [path.name for path, text in reference_pages.pages().items() if path.read_text() != text] == [], (
        "Run `make docs`."
    )


def test_only_pages_whose_examples_are_run_have_any():
    with_examples = {page for page, examples in EXAMPLES.items() if any(language != "text" for language, _ in examples)}
    assert with_examples == {"README.md", *GUIDES, "contributing/families.md", "contributing/plug-ins.md"}


def test_the_example_of_a_family_runs(tmp_path):
    run_examples(EXAMPLES["contributing/families.md"], tmp_path, Path(sys.executable).parent)


@pytest.mark.parametrize(
    ("shown", "fits"), [("in 0.77 s\n...\nend", True), ("in 0.77 s\nend", False), ("on ...", False)]
)
def test_an_examples_output_may_differ_only_in_its_time_and_its_omissions(shown, fits):
    assert is_shown("in 12.01 s\nmiddle\nend\n", shown) == fits


def test_the_example_in_the_help_of_batch_runs(tmp_path):
    (tmp_path / "runs").mkdir()
    for name in ("first.pt", "second.pt"):
        (tmp_path / "runs" / name).write_bytes((GOLDEN / "model.pt").read_bytes())
    example = run("batch", "--help").stdout.partition("Example of JOBS.toml:\n")[2].partition("\n\n")[0]
    (tmp_path / "jobs.toml").write_text(example)
    weightcast.batch(tmp_path / "jobs.toml", workers=1)
    assert listing(tmp_path / "release") == ["first.safetensors", "second.safetensors"]


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", prose(path.read_text()))
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (ROOT / name for name in PAGES):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page.read_text())):
            target = page.parent / (name or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_every_guide_is_in_the_index():
    assert [page for page in GUIDES if page.removeprefix("docs/") not in PAGES["docs/README.md"]] == []


def prose(text):
    return re.sub(r"(?s)```.*?```", "", text)


def named_in_column(page, column):
    """The code spans in that column of all the page's tables."""
    rows = (re.split(r"(?<!\\)\|", line)[1:-1] for line in PAGES[page].splitlines() if line.startswith("| "))
    return {name for row in rows for name in re.findall(r"`([\w.-]+)`", row[column])}


@pytest.mark.parametrize("command", ["convert", "diff"])
def test_a_long_help_has_a_topic_for_every_option(command):
    others = run(command, "--help").stdout.partition("Other options:")[2]
    assert re.findall(r"--[\w-]+", others) == ["--json", "--quiet", "--help"]


def test_the_reference_has_every_command_with_every_option():
    sections = dict(re.findall(r"(?ms)^## (\w+)\n(.*?)(?=^## |\Z)", PAGES["docs/reference/commands.md"]))
    assert sections.keys() == reference_pages.command_group.commands.keys()
    for command, text in sections.items():
        flags = re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", run(command, "--help").stdout)
        assert [flag for flag in flags if flag not in text] == ["--help"]


def test_every_flag_in_the_manual_exists():
    known = set(re.findall(r"--[\w-]+", PAGES["docs/reference/commands.md"]))
    of_llama_cpp = {"--mmproj", "--reranking", "--lora"}
    for page in (name for name in PAGES if name.startswith("docs/") and name != "docs/benchmarks.md"):
        assert set(re.findall(r"(?<=[` ])--[\w-]+", prose(PAGES[page]))) - known - of_llama_cpp == set(), page


def test_every_format_is_in_the_table_of_formats():
    report = weightcast.doctor()
    built_in = {*report.reads, *report.writes} - {plugin.name for plugin in report.plugins}
    assert built_in - named_in_column("docs/reference/formats.md", 1) == set()


def test_every_public_name_is_documented():
    reference = PAGES["docs/reference/api.md"] + PAGES["docs/reference/troubleshooting.md"]
    assert [name for name in weightcast.__all__ if not re.search(rf"(`|### ){name}\b", reference)] == []
    assert [name for name in weightcast.formats.__all__ if name not in PAGES["contributing/plug-ins.md"]] == []


def codes_given_as_warnings():
    for path in (*ROOT.glob("convert/**/*.py"), *ROOT.glob("formats/**/*.py")):
        if "warn" in (source := path.read_text()):
            for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
                if call.args and ast.unparse(call.func).endswith(("warn", "warning")):
                    yield getattr(call.args[0], "value", None)


def test_troubleshooting_has_every_warning_and_no_unknown_one():
    listed = {name for name in named_in_column("docs/reference/troubleshooting.md", 0) if not name.endswith("Error")}
    assert set(get_args(Code)).intersection(codes_given_as_warnings()) - listed == set()
    assert listed - set(get_args(Code)) == set()
