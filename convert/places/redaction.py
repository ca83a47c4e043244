"""Removes credentials from the errors of remote services, so that they are safe to print or log."""

import os
import re

_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS")
_SHORTEST_SECRET = 4
_LONGEST_TEXT = 300


def redacted(error: BaseException) -> str:
    """The error's first line and S3 error code, without query strings, response bodies or secrets from the environment.

    A signed URL carries credentials in its query, and S3 repeats the signed request in the body of its response.
    """
    text = str(error)
    code = re.search(r"<Code>(\w+)</Code>", text)
    text = re.sub(r"\?\S+|(?<=://)[^/\s]*@", "", re.split(r"[<\n{]", text, maxsplit=1)[0]).rstrip(": ")
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name.upper()) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return text[:_LONGEST_TEXT] + (f" ({code[1]})" if code else "")
