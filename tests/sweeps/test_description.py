"""A directory knows a setting by its content, and finds which settings hold code."""

import collections
import datetime
import decimal
import enum
import fractions
import functools
import json
import re
import types
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse

import jaxstab as js
from jaxstab.numerics.description import code_in, describe


class Slots:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class Node:
    def __init__(self, x):
        self.x, self.myself = x, self


Level = enum.Enum("Level", "low middle high")
KINDS = {
    "frame": lambda x: pd.DataFrame({"reward": [0.0] * 2000 + [x], "id": "a"}),
    "text in a frame": lambda x: pd.DataFrame({"id": ["a"] * 2000 + [f"b{x}"]}),
    "column name": lambda x: pd.DataFrame({x: [0]}),
    "series": lambda x: pd.Series([x]),
    "index": lambda x: pd.Series([0], [x]),
    "frozenset": lambda x: frozenset([x, "a"]),
    "range": range,
    "slice": slice,
    "fraction": lambda x: fractions.Fraction(1, x),
    "decimal": decimal.Decimal,
    "complex": lambda x: x * 1j,
    "bytes": bytes,
    "slots": Slots,
    "cycle": Node,
    "deque": lambda x: collections.deque([x]),
    "date": lambda x: datetime.date(2000, 1, x),
    "pattern": lambda x: re.compile("a" * x),
    "enum": Level,
    "ufunc": lambda x: [None, np.sin, np.cos][x],
    "jax function": lambda x: [None, jnp.sin, jnp.cos][x],
    "generator": np.random.default_rng,
    "sparse": lambda x: scipy.sparse.csr_array([[x]]),
    "namespace": lambda x: types.SimpleNamespace(x=x),
    "deep": lambda x: json.loads('{"a":' * 30 + str(x) + "}" * 30),
}


@pytest.mark.parametrize("kind", KINDS)
def test_equal_values_are_described_alike_and_others_are_not(kind):
    one, again, other = (json.dumps(describe(KINDS[kind](x))) for x in (1, 1, 2))
    assert one == again != other


def test_a_path_is_known_by_its_content(tmp_path):
    file, seen = tmp_path / "rewards.txt", []
    for text in ("1", "1", "2"):
        file.write_text(text)
        seen.append([describe(file), describe(tmp_path)])
    assert seen[0] == seen[1] and all(a != b for a, b in zip(*seen[1:], strict=True))


def test_built_in_parts_hold_no_code():
    rows = js.Transitions(np.eye(4), np.ones(4), np.ones(4) / 2, np.eye(4))
    network = js.MLP(activation=jax.nn.tanh)
    parts = [
        js.Stability(metrics=["msve"]),
        js.TD(value=network, optimizer=functools.partial(optax.adam, b1=0.5)),
        js.IQL(),
        js.ChainWalk(features=js.Polynomial(2)),
        js.CartPole(),
        js.FixedData(rows, held_out=0.5),
    ]
    assert not code_in(describe(parts))


def test_code_is_found_wherever_it_is_held():
    class Pair(typing.NamedTuple):
        x: float

    def tanh(x):
        return x

    for code in tanh, Pair(1), Pair, Slots(1), jax.jit(tanh), functools.partial(tanh), Level.low:
        assert code_in(describe({"value": [1, code]})) == ["value"]


def test_a_digest_of_cells_is_that_of_release_0_2():
    frame = pd.DataFrame({"day": [datetime.date(2000, 1, 1)], "cost": [decimal.Decimal(1)]})
    assert describe(frame)["sha256"][:16] == "1dee0c3bb4098872"
