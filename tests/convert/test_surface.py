"""What programs and type checkers see of the library: report classes, choices and the log."""

import inspect
import logging
import subprocess
import sys
from importlib import import_module
from typing import get_args

import weightcast
from support import GOLDEN, normal
from support import torch_files as pt
from weightcast.common import arguments
from weightcast.common.reports import Report
from weightcast.formats.dtypes.dtype import CASTABLE
from weightcast.formats.registry import formats
from weightcast.planning.plan import convert_options


def literals(annotation):
    if isinstance(annotation, str):
        return {annotation}
    return {value for part in get_args(annotation) for value in literals(part)}


def test_every_report_class_is_public():
    public = {getattr(weightcast, name) for name in weightcast.__all__}
    # A class with slots replaces the one that it was made from, which may not have been collected yet.
    reports = {getattr(import_module(kind.__module__), kind.__name__) for kind in Report.__subclasses__()}
    assert weightcast.ConversionReport in reports
    assert reports - public == set()


def test_the_literal_types_list_what_is_accepted():
    options, writable = convert_options(), [each for each in formats.BUILT_IN if each.writer]
    assert literals(arguments.OverflowPolicy) == set(options["on_overflow"].choices)
    assert literals(arguments.TiePolicy) == set(options["tied"].choices)
    assert literals(arguments.FormatName) == {each.name for each in writable}
    assert literals(arguments.CompressionName) == {
        name for each in writable for name in each.load_writer().compressions
    }
    assert literals(arguments.DTypeName) == {dtype.lower() for dtype in CASTABLE}
    assert literals(arguments.SchemeName) == set(options["quantize"].help().split(": ")[1].split(".")[0].split(", "))


def test_every_choice_of_every_function_is_a_literal_type():
    names = {"on_overflow", "tied", "to", "compress", "dtype", "quantize"}
    for function in (weightcast.convert, weightcast.create, weightcast.diff):
        parameters = inspect.signature(function).parameters
        assert [name for name in names & parameters.keys() if not literals(parameters[name].annotation)] == []


def test_create_takes_every_option_that_concerns_the_output():
    about_the_source = {"resume", "key", "all", "variant", "include", "exclude", "strip_prefix", "rename"}
    about_the_source |= {
        "average",
        "adapter",
        "adapter_scale",
        "average_weights",
        "ema",
        "drop_metadata",
        "scheduler",
        "dry_run",
    }
    assert convert_options().keys() - inspect.signature(weightcast.create).parameters.keys() == about_the_source


def test_the_log_has_each_step_and_remark_with_names_escaped(tmp_path, caplog):
    source = pt.save(tmp_path / "in.pt", pt.tensors({"w": normal(2), "\x1b[2J\n": normal(2)}))
    with caplog.at_level(logging.DEBUG, "weightcast"):
        report = weightcast.convert(source, tmp_path / "out.zt", include="w", keep="100%s")
    by_level = {level: [text for _, each, text in caplog.record_tuples if each == level] for level in (10, 20, 30)}
    assert by_level[logging.WARNING] == list(report.warnings) != []
    assert by_level[logging.INFO][0] == f"Opened {source} (pytorch), with 2 tensors."
    assert by_level[logging.INFO][1:-1] == list(report.notes) != []
    assert by_level[logging.INFO][-1].startswith(f"Published {tmp_path / 'out.zt'} (ztensor)")
    assert by_level[logging.DEBUG][-1] == f"Wrote out.zt, of {report.output_bytes:,} bytes."
    assert all(text.isprintable() for text in caplog.messages)


def test_the_log_is_silent_until_it_has_a_handler_however_late(tmp_path):
    call = f"weightcast.inspect({str(GOLDEN / 'model.pt')!r}, include='{{}}')"
    steps = ["import weightcast", call.format("one"), "import logging", call.format("two"), "logging.basicConfig()"]
    script = "; ".join([*steps, call.format("three")])
    [line] = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stderr.splitlines()
    assert line.startswith("WARNING:weightcast:")
    assert "'three'" in line
