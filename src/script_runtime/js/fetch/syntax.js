/** @file The syntax of HTTP tokens, header values and header parameters. */

// These patterns match only invalid input, so that valid input does not end up in `RegExp.input`.
const NON_TOKEN_CHARACTER = /[^\w!#$%&'*+.^`|~-]/;
const LINE_BREAK_OR_NULL = /[\0\r\n]/;
const NON_BYTE_CHARACTER = /[\u0100-\uffff]/;

/**
 * @param {unknown} value
 * @param {string} description Names `value` in the error.
 */
export function expectToken(value, description) {
  const text = String(value);
  if (text === "" || NON_TOKEN_CHARACTER.test(text)) throw new TypeError(`"${text}" is not a valid ${description}`);
  return text;
}

/** @param {number} code */
const isHttpWhitespace = (code) => code === 0x20 || code === 0x09 || code === 0x0a || code === 0x0d;

/**
 * Trims and validates `value`. Errors omit it, since it may be a credential.
 * @param {string} name
 * @param {unknown} value
 */
export function normalizeHeaderValue(name, value) {
  const text = String(value);
  let start = 0;
  let end = text.length;
  while (start < end && isHttpWhitespace(text.charCodeAt(start))) start++;
  while (start < end && isHttpWhitespace(text.charCodeAt(end - 1))) end--;
  const trimmed = text.slice(start, end);
  if (LINE_BREAK_OR_NULL.test(trimmed)) {
    throw new TypeError(`the value of the header ${name} holds a line break or U+0000`);
  }
  if (NON_BYTE_CHARACTER.test(trimmed)) {
    throw new TypeError(`the header ${name} contains a character that is invalid in HTTP; encode its value`);
  }
  return trimmed;
}

/** @param {unknown} value */
export function expectStatusText(value) {
  const text = String(value);
  if (LINE_BREAK_OR_NULL.test(text) || NON_BYTE_CHARACTER.test(text)) {
    throw new TypeError("statusText contains a line break, U+0000 or a character above U+00FF");
  }
  return text;
}

/**
 * Parses a header of the form `type; name=value; name="value"`. The type and the names are lower-cased, and the first
 * occurrence of a name applies. A backslash is literal, as in the file names that browsers send.
 * @param {string} header
 */
export function parseParameterizedHeader(header) {
  /** @type {Map<string, string>} */
  const parameters = new Map();
  for (const [, name, quoted, unquoted] of header.matchAll(/;\s*([^\s;=]+)\s*=\s*(?:"([^"]*)"|([^;]*))/g)) {
    if (!parameters.has(name.toLowerCase())) parameters.set(name.toLowerCase(), quoted ?? unquoted.trim());
  }
  return { type: header.split(";", 1)[0].trim().toLowerCase(), parameters };
}
