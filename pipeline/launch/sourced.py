"""Copies sourced files into the script that sources them, where a rewrite can reach their flags."""

import re

from pipeline.launch.edits import Edit, newline_of
from pipeline.launch.script import Script
from pipeline.launch.shell.files import load_code

_MARKER = "STAGEWISE_SOURCED"
_NEEDS_ITS_PLACE = re.compile(rf"BASH_SOURCE|{_MARKER}")


def with_sourced_files(script: Script) -> tuple[str, list[str]]:
    """The new text, and the files in it. One that asks for its own path cannot be moved, and stays."""
    code, newline = script.code, newline_of(script.code)
    places = {file.span: file.path for file in script.sourced if file.span and file.path}
    copied = []
    for span, path in sorted(places.items(), reverse=True):
        text = load_code(path)[0].removeprefix("\ufeff")
        if "--" in text and not _NEEDS_ITS_PLACE.search(text):
            end = code.find("\n", span.end) + 1 or len(code)
            body = newline.join([*text.splitlines(), _MARKER, ""])
            code = Edit(end, end, body if code[:end].endswith("\n") else newline + body).apply(code)
            code = Edit(*span, f"/dev/stdin <<'{_MARKER}'").apply(code)
            copied.append(str(path))
    return code, copied
