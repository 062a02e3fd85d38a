import json
import math
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.core import settings
from surefoot.runs import build, config


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(text, False) for text in ("no", "Off", "false", "FALSE", "fAlse")],
        *[(text, True) for text in ("yes", "ON", "True")],
        *[(text, None) for text in ("none", "None", "null")],
        *[(".5", 0.5), ("-.5", -0.5), ("5.", 5.0), ("1e-3", 1e-3), ("+1E3", 1000.0)],
        *[("0", 0), ("-3", -3), ("1_000", 1000), ("0x1F", 31), ("0o17", 15)],
        *[("inf", math.inf), ("-Infinity", -math.inf)],
        *[("[.5, no, a]", [0.5, False, "a"]), ("(1,2)", [1, 2]), ("[]", [])],
        *[('{"a":{"b":null}}', {"a": {"b": None}}), ("{a: .5}", {"a": 0.5})],
        ("{a: 1e-3, b: [010, 1:30, '2']}", {"a": 1e-3, "b": ["010", "1:30", "2"]}),
        *[("{a = 1, b = 'x'}", {"a": 1, "b": "x"}), ("[{a = 1}]", [{"a": 1}])],
        *[("'no'", "no"), ('"12"', "12"), (r"'C:\new'", r"C:\new")],
        *[
            (text, text)
            for text in [
                *("", "n", "010", "1:30", "4x4", "1.2.3", "a: b", "#fff", "*", "~/a.xml", "-"),
                *("---", "!x", "[1, 2", "a=b", "1,5", "é", "C:\\a", "a:", "2024-01-31"),
            ]
        ],
    ],
)
def test_a_value_reads_as_it_was_meant(text, value):
    parsed = settings.parse(text)
    assert parsed == value and type(parsed) is type(value)


@pytest.mark.slow
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
        max_leaves=6,
    )
)
def test_any_json_reads_as_json(value):
    assert settings.parse(json.dumps(value)) == value


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("GRU", Literal["GRU", "LSTM"], "GRU"),
        ("lstm", Literal["GRU", "LSTM"], "LSTM"),
        ("A", Literal["a", "A"], "A"),
        ("Tanh", Literal["tanh"], "tanh"),
        ("2", Literal[1, 2], 2),
        ("off", Literal["on", "off"], "off"),
        ("off", bool | Literal["auto"], False),
        ("no", str, "no"),
        ("007", int, 7),
        ("1.500M", int, 1_500_000),
        ("100.0", int, 100),
        ("100.000", float, 100.0),
        ("18446744073709551615", int, 2**64 - 1),
        ('["state", "goal"]', tuple[str, ...], ("state", "goal")),
    ],
)
def test_a_setting_reads_as_its_type(text, kind, value):
    assert sf.read_setting("x", text, kind) == value


def test_dotted_thousands_are_refused_in_a_flag_and_in_a_file():
    named = {"algorithm": "ppo", "task": "Ant-v5"}
    Path("c.toml").write_text("steps = 100.000\n[env_kwargs]\nmass = 2.000")
    assert config.read(Path("c.toml"))["env_kwargs"] == {"mass": 2.0}
    for layer in ({"steps": "100.000"}, config.read(Path("c.toml"))):
        with pytest.raises(sf.ConfigError, match="ambiguous: write 100 or 100_000"):
            build.resolve(named, layer)


def test_a_setting_spelt_two_ways_in_a_file_is_refused():
    Path("c.toml").write_text("n-steps = 4\nn_steps = 8")
    with pytest.raises(sf.ConfigError, match="both n-steps and n_steps"):
        config.read(Path("c.toml"))
