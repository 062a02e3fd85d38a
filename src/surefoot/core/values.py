"""Values as people type them. PyYAML parses them, with rules that hold no surprises.

YAML's own would take `1e-3` for text, `010` for eight and `1:30` for ninety.
"""

import contextlib
import re
import tomllib
from collections.abc import Callable
from typing import ClassVar

import yaml

_DIGITS = r"[0-9]+(_[0-9]+)*"
_WHOLE = r"(0|[1-9][0-9]*(_[0-9]+)*)"
_DECIMAL = rf"({_WHOLE}(\.({_DIGITS})?)?|\.{_DIGITS})(e[-+]?{_DIGITS})?"
_SCALARS: dict[str, tuple[str, Callable[[str], object] | None]] = {
    "null": ("none|null", None),
    "bool": ("true|yes|on|false|no|off", None),
    "int": (rf"[-+]?{_WHOLE}|0x[0-9a-f]+|0o[0-7]+|0b[01]+", lambda text: int(text, 0)),
    "float": (rf"[-+]?({_DECIMAL}|inf|infinity|nan)", float),
    "timestamp": (r"\d{4}-\d\d-\d\d(t\d\d:\d\d:\d\d)?", None),
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[str | None, list[object]]] = {}


def _add_scalar(kind: str, pattern: str, build: Callable[[str], object] | None) -> None:
    tag = f"tag:yaml.org,2002:{kind}"
    _Loader.add_implicit_resolver(tag, re.compile(f"({pattern})$", re.IGNORECASE), None)
    if build:
        _Loader.add_constructor(tag, lambda _, node: build(node.value))


for _kind, _rule in _SCALARS.items():
    _add_scalar(_kind, *_rule)
_Loader.add_constructor(  # JSON spells an emoji as two escapes
    "tag:yaml.org,2002:str",
    lambda _, node: node.value.encode("utf-16", "surrogatepass").decode("utf-16"),
)


def parse(text: str) -> object:
    """A number, a truth value, None, a `[list]`, a `{table}` or `'quoted text'`; else the text."""
    text = text.strip()
    ends = text[:1] + text[-1:]
    document = f"[{text[1:-1]}]" if ends == "()" else text
    if ends in ("[]", "()", "{}") and "=" in text:  # `{a = 1}`, as in a config file
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(f"value = {document}")["value"]
    # Anything else is kept from YAML, to which `a: b` is a table and `#fff` a comment.
    if ends in ("[]", "()", "{}", "''", '""') or re.fullmatch(r"[.+-]*\w([\w.+:-]*[\w.])?", text):
        with contextlib.suppress(yaml.YAMLError, ValueError):
            return yaml.load(document, _Loader)
    return text
