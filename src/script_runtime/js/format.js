/** @file Formats values for log lines and errors. */

const MAX_CAUSE_DEPTH = 3;

/**
 * Never throws, since a log call must not fail a run.
 * @param {any} value
 * @returns {string}
 */
export function formatValue(value) {
  try {
    if (typeof value !== "object" || value === null) return String(value);
    if (value instanceof Error) return formatError(value, MAX_CAUSE_DEPTH);
    if (value instanceof Date) return value.toJSON() ?? String(value);
    const hasCustomToString = typeof value.toString === "function" && value.toString !== Object.prototype.toString;
    return hasCustomToString && !Array.isArray(value) ? String(value) : formatAsJson(value);
  } catch {
    return "[a value that cannot be shown]";
  }
}

/**
 * @param {Error} error
 * @param {number} causeDepth The number of causes to include.
 * @returns {string}
 */
function formatError(error, causeDepth) {
  const { cause } = error;
  if (cause === undefined || causeDepth === 0) return String(error);
  return `${error}; caused by ${cause instanceof Error ? formatError(cause, causeDepth - 1) : formatValue(cause)}`;
}

/** @param {object} root */
function formatAsJson(root) {
  /** @type {unknown[]} */
  const ancestors = [];
  return JSON.stringify(root, function (_key, value) {
    if (typeof value !== "object" || value === null) return value;
    ancestors.length = ancestors.indexOf(this) + 1;
    if (ancestors.includes(value)) return "[circular]";
    if (value instanceof Error) return String(value);
    const replacement = value instanceof Map || value instanceof Set ? [...value] : value;
    ancestors.push(value, replacement);
    return replacement;
  });
}

/**
 * Replaces the placeholders in the first value with the following values, and appends the remaining ones.
 * @param {RegExp} placeholder
 * @param {unknown[]} values
 */
export function formatMessage(placeholder, values) {
  if (typeof values[0] !== "string" || values.length === 1) return values.map(formatValue).join(" ");
  let index = 1;
  let line = values[0].replace(placeholder, (match) => (index < values.length ? formatValue(values[index++]) : match));
  while (index < values.length) line += ` ${formatValue(values[index++])}`;
  return line;
}
