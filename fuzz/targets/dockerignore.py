"""The rules of `.dockerignore`. An input's first line is a path, and the rest are the rules."""

import re

from sandlease.images import dockerignore
from sandlease.images.dockerignore import Ignore

PARSERS = [dockerignore]


def seeds():
    rules = "# note\n*.py[cod]\n**/cache\n/a/**\n!a/b/keep\n[^x-z]?\\*\n**.log\na/../b/"
    return [f"{path}\n{rules}".encode() for path in ("a/b/keep", "x/cache/y", "m.pyc", "b/c.log")]


def check(data):
    path, _, rules = data.decode(errors="replace").partition("\n")
    names = [name for name in path.split("/") if name not in ("", ".", "..")] or ["a"]
    verdicts = _verdicts(rules, names)
    assert _verdicts(rules.replace("\n", "\r\n\r\n"), names) == verdicts

    # A context's walk doesn't enter a folder that is excluded for good.
    if (True, False) in verdicts:
        assert verdicts[-1][0]
    # The last rule that matches decides, and any name can be spelled out.
    literal = re.sub(r"([*?\[\\!#])", r"\\\1", "/".join(names))
    if literal == literal.strip() and literal.isprintable():
        assert _verdicts(f"{rules}\n{literal}", names)[-1][0]
        assert not _verdicts(f"{rules}\n!{literal}", names)[-1][0]


def _verdicts(text, names):
    rules, verdicts = Ignore.parse(text), []
    for name in names:
        rules = rules.enter(name)
        verdicts.append((rules.excluded, rules.may_include_more))
    return verdicts
