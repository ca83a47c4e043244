"""Turns declared options into click's. Nothing is built or imported for a command that is not being run."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from weightcast.common.options import FLAG, NUMBER, Option, flag_name
from weightcast.formats.common.wording import without_signatures

OTHER = "Other options"
# The headings under which a long `--help` lists its options.
_TOPICS = {
    "Comparing": "atol rtol tolerances ignore_extra files unfold",
    "Types": "dtype keep cast on_overflow",
    "Quantizing": "quantize group_size imatrix tune fit dequantize",
    "Merging": "adapter adapter_scale average average_weights",
    "Deltas": "delta_from base",
    "Choosing and naming tensors": "variant key all ema include exclude text_only allow_partial strip_prefix rename",
    "Config, tokenizer and metadata": "files_from exclude_files include_files metadata drop_metadata",
    "Format of the output": "to runtime max_shard_size save_variant tied compress level",
    "Safety": "dry_run overwrite resume strict allow verify checksums ignore_sums fsync",
    "Resources": "threads chunk_bytes scratch_dir scheduler",
    OTHER: "json quiet",
}


class DiscreetGroup(click.Group):
    """click repeats an argument that it does not expect, and that may be a signed URL."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if (message := without_signatures(error.format_message())) == error.format_message():
                raise
            raise click.UsageError(message, error.ctx) from None


class LazyCommand(click.Command):
    """A command that asks `options` for its options only when it is run, or its help is shown."""

    def __init__(self, *arguments: Any, options: Callable[[], Iterable[click.Option]], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._pending: Callable[[], Iterable[click.Option]] | None = options

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if self._pending:
            self.params += self._pending()
            self._pending = None
        return super().get_params(ctx)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A shell turns `--base deltas/*` into many words. They are all bases, once no argument is left to fill."""
        words: list[str] = []
        is_filled = False
        for word in args:
            if words[-2:-1] == ["--base"] and not word.startswith("-"):
                is_filled = is_filled or self._has_all_arguments(ctx, words)
                words += ["--base"] * is_filled
            words.append(word)
        return super().parse_args(ctx, words)

    def _has_all_arguments(self, ctx: click.Context, words: list[str]) -> bool:
        given = self.make_parser(ctx).parse_args([*words])[0]
        return all(
            isinstance(given.get(each.name or ""), str) for each in self.params if isinstance(each, click.Argument)
        )


class CommandWithTopics(LazyCommand):
    """A command with so many options that its help groups them."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        left = {each.name: each for each in self.get_params(ctx) if isinstance(each, click.Option)}
        topics = {topic: [left.pop(name) for name in names.split() if name in left] for topic, names in _TOPICS.items()}
        # An option that no topic names comes last.
        topics[OTHER] += left.values()
        for topic in filter(topics.get, topics):
            with formatter.section(topic):
                formatter.write_dl([row for option in topics[topic] if (row := option.get_help_record(ctx))])


class _LazyHelpOption(click.Option):
    def __init__(self, names: list[str], describe: Callable[[], str], **keywords: Any) -> None:
        super().__init__(names, **keywords)
        self._describe = describe

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        self.help = self._describe()
        return super().get_help_record(ctx)


def click_flag(name: str, text: str) -> click.Option:
    return click.Option([name], is_flag=True, help=text)


def click_value(name: str, metavar: str, text: str, kind: type = str) -> click.Option:
    return click.Option([name], metavar=metavar, type=kind, help=text)


def click_options(options: Mapping[str, Option]) -> list[click.Option]:
    made: list[click.Option] = []
    for name, option in options.items():
        names, settings = [flag_name(name)], dict[str, Any]()
        if option.default is True:
            names, settings = [flag_name(f"no_{name}"), name], {"is_flag": True, "flag_value": False, "default": True}
        elif option.kind is FLAG:
            settings = {"is_flag": True}
        elif option.choices:
            settings = {"type": click.Choice(option.choices), "default": option.default, "show_default": True}
        else:
            kind = int if option.kind is NUMBER else str
            settings = {"metavar": option.metavar, "type": kind, "multiple": option.kind.repeatable}
        if callable(option.help):
            made.append(_LazyHelpOption(names, option.help, **settings))
        else:
            made.append(click.Option(names, help=option.help + " Repeatable." * option.kind.repeatable, **settings))
    return made
