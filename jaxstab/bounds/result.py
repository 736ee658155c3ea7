"""A bound's value, with what a reader must know before using it."""

import math
from collections.abc import Iterable

# A bound is informative when it is under this share of the trivial one.
INFORMATIVE = 0.1


class Bound(float):
    """A bound's value as a float, with a verdict. It is infinite where the theorem does not apply.

    Attributes:
        name: The quantity that is bounded, or the paper's statement.
        trivial: The bound that is known without the theorem; infinite if there is none.
        formula: The formula's value, even where the theorem does not apply.
        verdict: "informative" (under a tenth of `trivial`), "weak" (under it), "trivial" (not under
            it), "inapplicable" (an assumption fails, or n is too small) or "invalid" (as printed,
            and known to be false in general).
        notes: Sentences that give the reasons for the verdict, and any caveats.
    """

    name: str
    trivial: float
    formula: float
    verdict: str
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        judgment = self.verdict
        if 0 <= self < self.trivial < math.inf:
            judgment += f", {100 * self / self.trivial:.2g}% of the trivial {self.trivial:.6g}"
        return "\n  ".join([f"{self.name}: {float(self):.6g} ({judgment})", *self.notes])

    def __str__(self) -> str:
        return str(float(self))


def create_bound(
    name: str,
    formula: float,
    trivial: float = math.inf,
    *,
    unmet: Iterable[str] = (),
    flaws: Iterable[str] = (),
    notes: Iterable[str] = (),
) -> Bound:
    """Make a `Bound` from a formula's value, and give it a verdict.

    `unmet` lists the assumptions that fail, which make the bound "inapplicable". Otherwise `flaws`,
    the errors in a printed statement, make it "invalid". `notes` do not affect the verdict.
    """
    unmet, flaws = tuple(dict.fromkeys(unmet)), tuple(flaws)
    # NaN is the product of 0 and an infinite constant, which guarantees nothing.
    formula, trivial = (math.inf if math.isnan(x) else float(x) for x in (formula, trivial))
    bound = Bound(math.inf if unmet else formula)
    bound.name, bound.formula, bound.trivial = name, formula, trivial
    bound.notes = (*unmet, *flaws, *dict.fromkeys(notes))
    if unmet:
        bound.verdict = "inapplicable"
        return bound
    if formula >= trivial:
        bound.verdict = "trivial"
        bound.notes += (
            f"It is no better than the trivial bound, {trivial:.6g}."
            if math.isfinite(trivial)
            else "It is beyond the range of float64.",
        )
    else:
        bound.verdict = "informative" if formula < INFORMATIVE * trivial else "weak"
    if flaws:
        bound.verdict = "invalid"
    return bound
