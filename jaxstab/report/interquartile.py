"""The interquartile mean over seeds, with a percentile bootstrap interval."""

import numpy as np
import xarray as xr

# The 2,000 resamples are drawn in batches, which bounds the memory that many seeds take.
_BATCH_COUNT, _BATCH_SIZE = 20, 100


def estimate_interquartile_mean(values: xr.DataArray, confidence: float) -> dict[str, xr.DataArray]:
    """Return `iqm` and its interval from `low` to `high`, ignoring NaN. One run has no interval.

    A point's result depends only on its sorted values, and not on the rest of the grid.
    """
    values = values.transpose(..., "seed")
    ordered, counts = np.sort(values.values), values.count("seed")
    table = np.full((3, *counts.shape), np.nan)
    levels = (1 - confidence) / 2, (1 + confidence) / 2
    for count in np.setdiff1d(counts, [0]):
        selected, kept = counts.values == count, slice(count // 4, count - count // 4)
        samples = ordered[selected, :count]
        table[0, selected] = samples[:, kept].mean(1)
        if count > 1:
            table[1:, selected] = np.quantile(_resample_means(samples, kept), levels, axis=1)
    return {k: counts.copy(data=x) for k, x in zip(("iqm", "low", "high"), table, strict=True)}


def _resample_means(samples: np.ndarray, kept: slice) -> np.ndarray:
    """For each sorted row of `samples`, the mean of the `kept` ranks of each bootstrap resample.

    Sorting a resample's indices sorts its values. So its trimmed mean is a weighted sum with the
    same weights for every row, and a batch of resamples is one matrix product.
    """
    generator, count, means = np.random.default_rng(0), samples.shape[1], []
    for _ in range(_BATCH_COUNT):
        indices = np.sort(generator.integers(count, size=(_BATCH_SIZE, count)))[:, kept]
        offsets = count * np.arange(_BATCH_SIZE)[:, None]
        weights = np.bincount((indices + offsets).ravel(), minlength=_BATCH_SIZE * count)
        means.append(samples @ weights.reshape(_BATCH_SIZE, count).T / indices.shape[1])
    return np.hstack(means)
