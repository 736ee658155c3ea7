"""The text of ids: which are numbers, and which may be one id written twice."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from jaxstab.log_io.options import LogOptions, setting
from jaxstab.log_io.source import is_whole

# Actions with more distinct fractions than this are continuous, however long the log.
MAX_LABELS = 100
PLACEHOLDERS = ("nan", "na", "n/a", "null", "none", "#n/a")
_GAP = r"[\s\x00-\x1f_\-.,;:!?'\"`/()\[\]\u00ad\u200b-\u201f\u2060\ufeff]"
# Ids are compared without punctuation, except between digits (group 1), and as a number's sign or
# leading point, or in a grade such as A- (group 2).
_PUNCTUATION = re.compile(rf"(?<=\d)({_GAP}+)(?=\d)|((?<![^\W_])[-.](?=\d)|-$)|{_GAP}")


def is_fractional(labels: Sequence[str] | np.ndarray) -> bool:
    """Whether these are measurements rather than ids: mostly numbers, and not all whole."""
    text = pd.Series(labels, dtype=object).str.replace("\N{MINUS SIGN}", "-")
    numeric = text[text.str.fullmatch(r"[+-]?\d*[.,]?\d+(?:[eE][+-]?\d+)?").astype(bool)]
    return 2 * len(numeric) > (text != "").sum() and bool(numeric.str.contains("[.,]").any())


def find_sole_text(labels: np.ndarray) -> str | None:
    """The one id that is not a whole number, if all the others are."""
    text = list(itertools.islice((x for x in labels if x and not is_whole(x)), 2))
    return text[0] if len(labels) > len(text) == 1 else None


def check_placeholders(role: str, labels: np.ndarray) -> Iterator[str]:
    """A note, if the one id that is not a number is a word for a missing value, such as NaN."""
    if (text := find_sole_text(labels)) and text.lower() in PLACEHOLDERS:
        yield f"{text!r} was read as one more {role}, though all the others are numbers."


def check_spellings(role: str, labels: np.ndarray, options: LogOptions) -> Iterator[str]:
    """An ambiguity, if two ids differ only in case, Unicode form, spacing or punctuation."""
    if options.similar_ids or all(map(is_whole, labels)):
        return
    # Many ids from a tiny alphabet, such as the boards "X.O" and ".XO", need their punctuation.
    if len(labels) > 4 and len(set("".join(labels))) <= 6:
        return
    first: dict[str, str] = {}
    pairs = [(one, text) for text in labels if (one := first.setdefault(_key(text), text)) != text]
    if pairs:
        alike = len({unicodedata.normalize("NFKC", text) for text in pairs[0]}) == 1
        one, other = (f"{text!r} ({text!a})" if alike else repr(text) for text in pairs[0])
        more = f", as do {len(pairs) - 1:,} more pairs" if len(pairs) > 1 else ""
        yield (
            f"{one} and {other} differ only in case, Unicode form, spacing or punctuation{more}. "
            f"If they are one {role}, spell them alike; if two, set "
            f"{setting('similar_ids', 'distinct')}."
        )


def _key(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    key = _PUNCTUATION.sub(lambda m: m[2] or (_between(m[1]) if m[1] else ""), folded)
    return key or folded


def _between(gap: str) -> str:
    """Reduce the punctuation between two digits to a space, keeping a minus sign at its end."""
    return " -" if len(gap) > 1 and gap.endswith("-") else " "
