"""The progress bar of long jobs."""

import sys
import weakref
from typing import Any

# Each open bar that is shown, and how many episodes have run on the host since it opened.
_episode_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def progress_bar(total: float, unit: str, progress: bool | None, done: int = 0) -> Any:
    """A tqdm bar. With `progress=None` it shows only in a terminal or a notebook."""
    import tqdm

    shown = sys.stderr.isatty() or "ipykernel" in sys.modules if progress is None else progress
    layout = "{l_bar}{bar}| {n:.0f}/{total:.0f}{unit} [{elapsed}<{remaining}{postfix}]"
    # Fractional updates can sum to slightly more than the total by rounding, hence the slack.
    bar = tqdm.tqdm(
        total=total + 0.25,
        initial=done,
        unit=f" {unit}s",
        disable=not shown,
        leave=False,
        bar_format=layout,
    )
    if shown:
        _episode_counts[bar] = 0
    return bar


def report_episodes(count: int) -> None:
    """Count finished rollouts on the open bar, which may not otherwise move for minutes."""
    for bar in [x for x in _episode_counts if not x.disable]:
        _episode_counts[bar] += count
        bar.set_postfix_str(f"{_episode_counts[bar]:,} episodes")


def no_progress(done: float) -> None:
    """Stands in for a bar's `update`."""
