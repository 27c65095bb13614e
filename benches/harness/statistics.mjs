/** @file Summary statistics. The averages, percentiles and slope are NaN for too few samples, which fails the trial. */

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** @param {number[]} values */
export const mean = (values) => sum(values) / values.length;

/**
 * Returns the percentile at `fraction` (0 to 1), interpolating linearly between adjacent values.
 * @param {number[]} values
 * @param {number} fraction
 */
export function percentile(values, fraction) {
  const sorted = values.toSorted((a, b) => a - b);
  const index = (sorted.length - 1) * fraction;
  const lowerValue = sorted[Math.floor(index)];
  return lowerValue + (sorted[Math.ceil(index)] - lowerValue) * (index % 1);
}

/** @param {number[]} values */
export const median = (values) => percentile(values, 0.5);

/**
 * Returns the median slope over all pairs of values (Theil-Sen), so that a single outlier does not produce a trend.
 * @param {number[]} values
 */
export function slope(values) {
  return median(
    values.flatMap((laterValue, j) => values.slice(0, j).map((earlierValue, i) => (laterValue - earlierValue) / (j - i))),
  );
}
