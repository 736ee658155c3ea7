"""The report that `jaxstab sweep` prints."""

from typing import Any

import xarray as xr

import jaxstab as js
from jaxstab.cli.common import Flags
from jaxstab.cli.printing import print_means, print_paragraph, print_table
from jaxstab.metrics.registry import METRICS, get_metric_names
from jaxstab.models.declarations import AIMS
from jaxstab.numerics import text
from jaxstab.report.findings import GAPS, MODEL_FREE_GAPS

_MEANINGS = {
    "parameter_gap": "weights",
    "prediction_gap": "values on held-out rows",
    "bellman_gap": "squared TD errors on held-out rows",
    "true_error_gap": "distance from the true values",
}
_CONTROLS_EXPLAINED = (
    "Read the gap for data beside the controls. With order, the twins have the same data in "
    "another order: a gap for data that is well below it is small beside the learner's own noise. "
    "With rounding, they differ in one last bit: a gap near that one comes from chaos, not from "
    "the data."
)
_VERDICTS = {"holds": "yes", "unclear": "no clear change", "does not hold": "the reverse"}
# For each claim, why some gaps do not show it at the default settings, and flags that reveal it.
_REASONS = {
    "gaps grow with T": (
        "T counts updates. Most gaps peak early, and fall as both fits settle.",
        "",
    ),
    "larger K, larger gaps": (
        "K is the target period. At a constant step size a long one only slows both fits. The "
        "trend appears if steps shrink by epoch:",
        "--step-size 0.2 --decay inverse --count-by epoch",
    ),
    "more off-policy, larger gaps": (
        "The changed transition seldom falls on an undersampled state. Draw it from the target "
        "policy, and the trend appears:",
        "--changed target",
    ),
}


def print_report(runs: xr.Dataset, settings: Flags, model_free: bool, as_published: bool) -> None:
    """Print the tables. `as_published` says that every setting is the stability paper's default."""
    # An axis with one value is in the heading, and would only widen the tables.
    runs = runs.squeeze(
        [x for x in runs["status"].dims if x not in ("seed", "step") and runs.sizes[x] == 1]
    )
    gaps = MODEL_FREE_GAPS if model_free else GAPS
    *first, last = (f"{_MEANINGS[x]} ({x})" for x in gaps[:3] if x in runs)
    meanings = f"{', '.join(first)} and {last}" if first else last
    unit = "episode" if "episode" in settings.get("changed", ()) else "transition"
    units = f"a share of their {unit}s" if "changed_fraction" in settings else f"one {unit}"
    generalization = (
        "The generalization_gap is one fit's squared TD error on held-out rows less that on "
        "its training rows. "
    ) * ("generalization_gap" in runs)
    print_paragraph(
        f"Each seed fits twins: two datasets that differ in {units}. A gap is how far "
        f"apart the two fits end, in their {meanings}. {generalization}Smaller is more stable."
    )
    if AIMS["max"] in (aim := runs.attrs["scored_against"]) and "true_error" in runs:
        print_paragraph(f"Errors are measured from {aim}.")
    print_means("Final gaps", runs, gaps)
    if decisions := tuple(name for name in get_metric_names("policy") if name in runs):
        print_paragraph(" ".join(f"The {x} is {METRICS[x].description}." for x in decisions))
        print_means("Final decisions", runs, decisions)
    if "changed" in runs.dims and {"order", "rounding"} & set(runs["changed"].values):
        print_paragraph(_CONTROLS_EXPLAINED)
    print_means("Final errors", runs, tuple(get_metric_names("optional")))
    if "algorithm" in runs.dims:
        title = f"Differences from {runs['algorithm'].values[0]}, seed by seed, with 95% intervals"
        shown = runs[[*(decisions or gaps[:2]), "status"]]
        if decisions and "changed" in runs.dims:
            shown, title = shown.isel(changed=0), f"{title}, for {runs['changed'].values[0]}"
        print_table(title, js.compare(shown, "algorithm"))
    elif not (model_free or "sampling" in settings) and len(
        verdicts := js.findings(runs)["verdict"]
    ):
        _print_findings(verdicts, explained=as_published)


def _print_findings(verdicts: Any, *, explained: bool) -> None:
    """Print a line for each claim. `explained` adds reasons, which hold only at the defaults."""
    print("The stability paper reports trends that depend on its settings, most of which it omits:")
    for claim, of_claim in verdicts.groupby(level=0, sort=False):
        names = of_claim.droplevel(0).rename(lambda name: name.removesuffix("_gap"))
        parts = (
            f"{word} for {', '.join(names.index[names == verdict])}"
            for verdict, word in _VERDICTS.items()
            if (names == verdict).any()
        )
        reason, command = _REASONS[claim] if explained and (of_claim != "holds").any() else ("", "")
        print(text.wrapped(f"{claim}: {'; '.join(parts)}. {reason}", "- "))
        if command:
            print(f"    jaxstab sweep {command}")
    print()
