"""Actions, from their columns: ids, combinations of whole numbers, or continuous vectors."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxstab.log_io.labels import MAX_LABELS, is_fractional
from jaxstab.log_io.options import setting
from jaxstab.log_io.parser_state import ParserState
from jaxstab.log_io.source import label

_FEW_LABELS, _BIN_COUNT = 20, 4


class Actions(NamedTuple):
    """The actions of a table's rows. Every field but `values` has an entry for each row.

    Attributes:
        values: The text of each distinct action, or a matrix of continuous actions.
        indices: Indices into `values`, or -1 for no action.
        code: The category on which statistical tests condition: the index of a discrete action, a
            quantile bin of a continuous one, or -1 for no action.
        is_zero: Whether the action is what zero filler would be read as.
    """

    values: np.ndarray
    indices: np.ndarray
    code: np.ndarray
    is_zero: np.ndarray


def resolve_action_type(parser: ParserState) -> None:
    """Set `action_type` if the actions are continuous, and decode a column of one-hot vectors."""
    source, names = parser.source, parser.roles["action"]
    if parser.has_continuous_actions:
        return
    is_scalar = len(names) == 1 and source.is_scalar(names[0])
    labels = [*set(source.sample_ids(names[0])) - {""}] if is_scalar else []
    if is_scalar and not source.holds_vectors(names[0]):
        is_continuous = is_fractional(labels)
    else:
        vectors = source.join_columns(names)
        if not is_scalar and _is_one_hot(parser, vectors):
            if len(names) == 1:
                parser.replace_column(names[0], _decode_one_hot(parser)[:, 0])
            return
        distinct = (pd.unique(x[np.isfinite(x)]) for x in vectors.T)
        is_continuous = any(len(x) > MAX_LABELS or (x % 1).any() for x in distinct)
    few, many = sorted((_FEW_LABELS, min(len(source) / 10, MAX_LABELS)))
    if parser.options.action_type or (is_scalar and not (is_continuous and len(labels) > few)):
        return
    kind, other = "discrete labels", "continuous"
    if is_continuous and (not is_scalar or len(labels) > many):
        kind, other = "continuous values", "discrete"
        parser.options = dataclasses.replace(parser.options, action_type="continuous")
    parser.notes.append(
        f"The actions were read as {kind}. If that is wrong, set {setting('action_type', other)}."
    )


def read_actions(parser: ParserState) -> Actions:
    """Read the actions, after `resolve_action_type`. Discrete ones are sorted."""
    source, names = parser.source, parser.roles["action"]
    if len(names) == 1 and source.is_scalar(names[0]) and not parser.has_continuous_actions:
        codes, labels = source.ids(names[0])
        values = np.array(sorted(set(labels) - {""}), object)
        sizes = pd.to_numeric(
            pd.Series(values, dtype=object).str.replace(",", "."), errors="coerce"
        )
        if sizes.notna().all():
            values = values[np.argsort(sizes.to_numpy(), kind="stable")]
        indices = pd.Index(values).get_indexer(labels)[codes]
        return Actions(values, indices, indices, indices == 0)
    vectors = _read_vectors(parser)
    if not parser.has_continuous_actions and _is_one_hot(parser, vectors):
        vectors = _decode_one_hot(parser)
    rows, code = np.flatnonzero(~np.isnan(vectors[:, 0])), np.full(len(vectors), -1)
    if parser.has_continuous_actions:
        code[rows] = _assign_bins(vectors[rows]) if len(rows) else 0
        indices = np.where(code < 0, -1, np.arange(len(code)))
        return Actions(vectors, indices, code, ~vectors.any(1))
    parser.combines_actions = vectors.shape[1] > 1
    distinct, code[rows] = np.unique(vectors[rows] + 0.0, axis=0, return_inverse=True)
    values = np.array([" ".join(map(label, x)) for x in distinct.tolist()], object)
    return Actions(values, code, code, code == 0)


def refuse_missing_actions(parser: ParserState, missing: np.ndarray) -> None:
    """Raise for the first row in the mask `missing`, whose step has no action."""
    source, names = parser.source, parser.roles["action"]
    reason = "where an action is needed"
    if parser.has_one_hot_actions:
        advice = setting("action_type", "discrete")
        reason += f". If the actions are not one-hot, and a vector of zeros is one, set {advice}"
    source.refuse(names[0], missing, reason)


def _read_vectors(parser: ParserState) -> np.ndarray:
    """The actions as a matrix, with a row of NaN for an empty one. Any other bad cell raises."""
    source, names = parser.source, parser.roles["action"]
    vectors = source.join_columns(names)
    invalid = ~np.isfinite(vectors).all(1)
    empty = np.flatnonzero(np.isnan(vectors).all(1))
    invalid[empty] = False
    for name in (name for name in names if source.columns[name].dtype.kind not in "biuf"):
        cells = pd.Series(list(source.columns[name].take(empty, axis=0)), dtype=object).astype(str)
        invalid[empty] |= cells.str.contains(r"\d", na=False).to_numpy(bool)  # Ragged, or text.
    if invalid.any():
        source.vectors(names, invalid)  # Raises, and names the cell at fault.
    return vectors


def _is_one_hot(parser: ParserState, vectors: np.ndarray) -> bool:
    """Whether each vector is one-hot, empty or, unless `action_type` is stated, all zeros."""
    if vectors.shape[1] < 2 or not ((vectors == 0) | (vectors == 1) | np.isnan(vectors)).all():
        return False
    counts = vectors.sum(1)
    return (
        1 in counts and np.nanmax(counts) == 1 and not (parser.options.action_type and 0 in counts)
    )


def _decode_one_hot(parser: ParserState) -> np.ndarray:
    """Each vector's index, as a matrix of one column. A vector of zeros has no action, so NaN."""
    vectors, parser.has_one_hot_actions = _read_vectors(parser), True
    return np.where(vectors.max(1) == 1, vectors.argmax(1), np.nan)[:, None]


def _assign_bins(vectors: np.ndarray) -> np.ndarray:
    """Each vector's quantile bin along the first principal component."""
    sample = vectors[:: 1 + len(vectors) // 20_000].astype(float)
    centered = sample - sample.mean(0)
    axis = np.linalg.eigh(centered.T @ centered)[1][:, -1]
    score = vectors @ axis.astype(vectors.dtype)
    return np.searchsorted(np.quantile(score, np.arange(1, _BIN_COUNT) / _BIN_COUNT), score)
