"""The manual's examples run, and it covers every flag, limit, format and public name."""

import re
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

import weightcast
from support import ROOT, listing, run
from support.families_table import with_table
from support.manual import EXAMPLES, PAGES, make_inputs, run_examples
from weightcast.formats.common import limits


# The plug-ins' examples and the recipes run from installed packages, in tests/interop.
@pytest.mark.parametrize(
    "page", sorted({name for name, examples in EXAMPLES.items() if examples} - {"plug-ins.md", "recipes.md"})
)
def test_the_examples_run(tmp_path, page):
    make_inputs(tmp_path)
    assert run_examples(page, tmp_path, Path(sys.executable).parent) == ""


def test_the_example_in_the_help_of_batch_runs(tmp_path):
    make_inputs(tmp_path)
    example = run("batch", "--help").stdout.partition("Example of JOBS.toml:\n")[2].partition("\n\n")[0]
    (tmp_path / "jobs.toml").write_text(example)
    weightcast.batch(tmp_path / "jobs.toml", workers=1)
    assert listing(tmp_path / "release") == ["first.safetensors", "second.safetensors"]


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", prose(path.read_text()))
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "golden/README.md"):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page.read_text())):
            target = page.parent / (name or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def prose(text):
    """A mention in an example explains nothing, so examples don't count as documentation."""
    return re.sub(r"(?s)```.*?```", "", text)


def table_rows(text):
    lines = (line for line in text.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def code_words(text):
    return {word for span in re.findall(r"`([^`]+)`", text) for word in re.findall(r"[\w-]+(?:\.\d+)?", span)}


def defined_words(text):
    """The words in code spans. A table row defines only what its first cell names, and merely refers to the rest."""
    return code_words(re.sub(r"(?m)^(\| .*?) \| .*$", r"\1", prose(text)))


def sections(page):
    """Each second-level heading with its text. The text before the first one has the heading ""."""
    pieces = ["", *re.split(r"(?m)^## (.*)\n", prose(PAGES[page]))]
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


@cache
def help_lists(*command):
    """The left column of each list in the `--help` output, by its heading."""
    result = run(*command, "--help")
    assert result.returncode == 0, result.stderr
    lists = re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", result.stdout)
    assert lists, result.stdout
    return {heading: re.findall(r"(?m)^  (\S+(?: \S+)*)", rows) for heading, rows in lists}


def commands():
    return help_lists()["Commands"]


@pytest.mark.parametrize("command", ["convert", "diff"])
def test_a_long_help_has_a_topic_for_every_option(command):
    assert help_lists(command)["Other options"] == ["--json", "-q, --quiet", "-h, --help"]


def option_words(command):
    """Each flag of a command, and each value of a flag that offers a choice, such as `--tied [copy|first]`."""
    entries = " ".join(entry for entries in help_lists(command).values() for entry in entries)
    choices = [choice for group in re.findall(r"[\w-]+(?:\|[\w-]+)+", entries) for choice in group.split("|")]
    return {*re.findall(r"--[\w-]+", entries), *choices} - {"--help"}


def manual_of(command):
    """The command's own section or page, and the sections that all commands share."""
    others = set(commands()) - {command}
    texts = [text for heading, text in sections("command-line.md").items() if heading not in others]
    return "\n".join([*texts, PAGES["batches.md"] if command == "batch" else ""])


def test_every_command_has_a_section_or_a_page():
    assert set(commands()) - set(sections("command-line.md")) == {"batch"}


def test_every_flag_of_every_command_is_documented_for_that_command():
    missing = [
        f"{command} {word}"
        for command in commands()
        for word in sorted(option_words(command) - defined_words(manual_of(command)))
    ]
    assert missing == []


def test_every_flag_in_the_command_line_manual_exists():
    documented = {word for word in code_words(prose(PAGES["command-line.md"])) if word.startswith("--")}
    assert documented - set().union(*map(option_words, commands())) - {"--help", "--version"} == set()


def test_the_table_of_limits_has_each_limit_with_its_value_in_the_words_of_its_error():
    _header, *rows = table_rows(sections("formats.md")["Limits"])
    enforced = [each for each in vars(limits).values() if isinstance(each, limits.Limit)]
    assert {row[0].lower(): row[1] for row in rows} == {each.subject.lower(): f"{each.most:,}" for each in enforced}


def built_in_formats(kind):
    report = weightcast.doctor()
    return set(getattr(report, kind)) - {plugin.name for plugin in report.plugins}


def test_every_format_is_in_the_table_of_formats():
    header, *rows = table_rows(sections("formats.md")[""])
    documented = code_words(" ".join(row[header.index("Name")] for row in rows))
    assert documented == built_in_formats("reads") | built_in_formats("writes")


def test_every_format_that_is_written_is_listed_under_to():
    [meaning] = [row[1] for row in table_rows(PAGES["command-line.md"]) if row[0].startswith("`--to ")]
    assert built_in_formats("writes") - code_words(meaning) == set()


@pytest.mark.parametrize("module", ["weightcast", "weightcast.formats", "weightcast.compat.ztensor"])
def test_every_public_name_is_documented(module):
    _header, *rows = table_rows(sections("library.md")["Public names"])
    documented = code_words(" ".join(row[1] for row in rows if row[0] == f"`{module}`"))
    if module == "weightcast":
        documented |= defined_words(sections("library.md")["Errors"]) & set(weightcast.__all__)
    assert documented == set(import_module(module).__all__)


def test_the_table_of_families_is_current():
    assert PAGES["models.md"] == with_table(PAGES["models.md"]), "Run `make families-table`."
