"""Turns a reranker's chat template into llama.cpp's kind, which is plain text with `{query}` and `{document}`.

Nothing is evaluated. A template is understood only if all that it does is to put messages into a fixed text.
"""

import re

_QUOTED = r"""(?:"[^"\\]*"|'[^'\\]*')"""
_OF_ROLE = r"""messages\|selectattr\(["']role["'],["'](?:eq|equalto|==)["'],["'](\w+)["']\)"""
_CONTENT = re.compile(
    rf"""(?:{_OF_ROLE}\|map\(attribute=["']content["']\)\|first|\({_OF_ROLE}\|first\)\.content)"""
    rf"(?:\|default\(({_QUOTED})(?:,true)?\))?"
)
_PLACES = {"query": "{query}", "document": "{document}"}
# Matching takes time that grows faster than a template's length, and those for reranking are short.
_LONGEST_TEMPLATE = 10_000


def is_for_pairs(template: str) -> bool:
    return all(re.search(f"""["']{role}["']""", template) for role in _PLACES)


def plain_template(template: str, prompt: str) -> str | None:
    """`prompt` is the system's message. The result is None if the template does anything else."""
    if (
        len(template) > _LONGEST_TEMPLATE
        or "{#" in template
        or any(each in template + prompt for each in _PLACES.values())
    ):
        return None
    contents = _PLACES | ({"system": prompt} if prompt else {})
    variables: dict[str, str] = {}

    def value_of(expression: str) -> str | None:
        tight = re.sub(rf"({_QUOTED})|\s+", lambda found: found[1] or "", expression)
        if found := _CONTENT.fullmatch(tight):
            return contents.get(found[1] or found[2], found[3][1:-1] if found[3] else None)
        return variables.get(tight)

    # Jinja drops the last line feed, and transformers has it drop the white space around a statement's line.
    first, *rest = re.split(r"(\{\{.*?\}\}|\{%.*?%\})", template.removesuffix("\n"), flags=re.DOTALL)
    pieces = [first]
    for tag, after in zip(rest[::2], rest[1::2], strict=True):
        inside = tag[2:-2].strip("-")
        assignment = re.fullmatch(r"\s*set\s+(\w+)\s*=(.*)", inside, re.DOTALL) if tag[1] == "%" else None
        if (value := value_of(assignment[2] if assignment else inside)) is None:
            return None
        if assignment:
            variables[assignment[1]], value, after = value, "", after.removeprefix("\n")
            pieces[-1] = re.sub(r"(?<=\n)[ \t]+\Z", "", pieces[-1])
        pieces[-1] = pieces[-1].rstrip() if tag[2] == "-" else pieces[-1]
        pieces += [value, after.lstrip() if tag[-3] == "-" else after]
    result = "".join(pieces)
    return result if all(each in result for each in _PLACES.values()) else None
