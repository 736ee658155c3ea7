"""The report of a comparison of policies."""

from typing import Any

import pandas as pd

from jaxstab.log_io.listing import episode_lines
from jaxstab.numerics import text
from jaxstab.ope.results.evaluation import influence_table


def report(table: pd.DataFrame) -> str:
    """What `jaxstab compare` prints."""
    details, first = table.attrs["policies"], table.index[0]
    setup = details[first]["evaluation"]["setup"]
    size = text.counted(setup["transitions"], "transition")
    size += f" in {text.counted(setup['episodes'], 'episode')}" if setup["episodes"] else ""
    horizon = f", for {text.counted(setup['horizon'], 'step')}" if setup["horizon"] else ""
    lines = [
        text.wrapped(
            f"Policies on {setup['log']} ({size}), at discount {setup['discount']:g}{horizon}"
        ),
        "",
    ]
    lines += [*summary(table), "", *doubts(table), *episode_lines(setup), ""]
    for name in table.index[1:]:
        if influential := details[name]["influential"][:3]:
            lines += [
                text.wrapped(
                    f"Rows that the difference of {name} hangs on (its change without each)"
                )
            ]
            lines += [*influence_table(influential), ""]
    notes = [
        x
        for policy in details.values()
        for x in policy["evaluation"]["warnings"]
        if x not in policy["doubts"]
    ]
    lines += ["Notes", *text.bullets(dict.fromkeys(notes))] if notes else []
    return "\n".join(lines).rstrip()


def summary(table: pd.DataFrame) -> list[str]:
    """The values, the differences and the verdicts, and how to read them."""
    rows = []
    for position, (name, row) in enumerate(table.iterrows()):
        gap = _with_interval(row["difference"], row["low"], row["high"], "+.3g") if position else ""
        value = _with_interval(row["value"], row["value_low"], row["value_high"], ".4g")
        shown = str(name) if len(str(name)) <= 18 else "..." + str(name)[-15:]
        rows.append({"policy": shown, "value": value, "difference": gap, "verdict": row["verdict"]})
    return [
        *text.table(rows),
        "",
        text.wrapped(
            "In parentheses are 95% intervals, for sampling error only. A difference is from the "
            "first policy, on the same resamples. It decides if its interval excludes 0 and no "
            "check puts it in doubt." + " Lower values are better." * table.attrs["minimize"]
        ),
    ]


def doubts(table: pd.DataFrame) -> list[str]:
    """List each policy's doubts. The baseline's are not repeated under the other policies."""
    lines, said = [], set[str]()
    baseline = table.index[0]
    for name, policy in table.attrs["policies"].items():
        fresh = [x for x in policy["doubts"] if x.removeprefix(f"Of {baseline}: ") not in said]
        said |= set(fresh) if name == baseline else set()
        if fresh:
            whole = " (nor is any difference from it)" if name == baseline else ""
            lines += [text.wrapped(f"Not reliable: {name}{whole}"), *text.bullets(fresh), ""]
    return lines


def as_dict(table: pd.DataFrame) -> dict[str, Any]:
    """The table with its details, ready for `json.dumps`."""
    rows = {str(name): dict(row) | table.attrs["policies"][name] for name, row in table.iterrows()}
    found = {"baseline": str(table.index[0]), "policies": rows, "minimize": table.attrs["minimize"]}
    return text.for_json(found)


def _with_interval(value: float, low: float, high: float, style: str) -> str:
    if pd.isna(value):
        return "none"
    return f"{value:{style}}" + ("" if pd.isna(low) else f" ({low:{style}} to {high:{style}})")
