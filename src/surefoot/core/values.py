"""Values as people type them on a command line, where nothing says what type they should have."""

import contextlib
import json
import re
import tomllib

import yaml

_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null")),
}


def parse(text: str) -> object:
    """A number, a truth value, None, a `[list]`, a `{table}` or `'quoted text'`; else the text."""
    text = text.strip()
    ends = text[:1] + text[-1:]
    if ends not in ("[]", "()", "{}", "''", '""'):
        return _word(text)
    document = f"[{text[1:-1]}]" if ends == "()" else text
    with contextlib.suppress(ValueError):
        return json.loads(document)
    with contextlib.suppress(ValueError):
        return tomllib.loads(f"value = {document}")["value"]
    with contextlib.suppress(yaml.YAMLError, TypeError, RecursionError):
        return _from_yaml(yaml.compose(document, yaml.BaseLoader))
    return text


def _word(text: str) -> object:
    if not re.match(r"[-+]?0\d", text):  # `010` is a name, or else eight to some and ten to others
        with contextlib.suppress(ValueError):
            return int(text, 0)
        with contextlib.suppress(ValueError):
            return float(text)
    return _WORDS.get(text.lower(), text)


def _from_yaml(node: yaml.Node) -> object:
    """YAML gives only the nesting. Its own rules take `1e-3` for text, and `1:30` for ninety."""
    if isinstance(node, yaml.MappingNode):
        return {_from_yaml(key): _from_yaml(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_from_yaml(item) for item in node.value]
    return node.value if node.style else _word(node.value)
