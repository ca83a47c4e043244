"""New names for tensors: prefixes are stripped, then each rule is applied in turn."""

import re

from weightcast.common.arguments import Patterns, Rules, as_list, as_pairs
from weightcast.common.globs import PatternCount
from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import quoted

COLLISION_REMEDY = "Change --rename or --strip-prefix so that the names stay apart."


class Renaming:
    def __init__(self, strip_prefix: Patterns, rename: Rules) -> None:
        self._rules = [
            ("--strip-prefix", prefix, re.compile(r"\A" + re.escape(prefix)), "") for prefix in as_list(strip_prefix)
        ]
        for pattern, replacement in as_pairs(rename, "--rename", "REGEX=NEW"):
            try:
                compiled = re.compile(pattern)
                compiled.sub(replacement, "")
            except (re.error, IndexError) as error:
                raise OptionError(f"--rename {quoted(f'{pattern}={replacement}')} is not valid: {error}") from None
            self._rules.append(("--rename", pattern, compiled, replacement))
        self._counts = [0] * len(self._rules)

    def apply(self, name: str) -> str:
        for index, (_, _, compiled, replacement) in enumerate(self._rules):
            name, count = compiled.subn(replacement, name)
            self._counts[index] += bool(count)
        return name

    def counts(self) -> list[PatternCount]:
        return [PatternCount(rule[0], rule[1], count) for rule, count in zip(self._rules, self._counts, strict=True)]
