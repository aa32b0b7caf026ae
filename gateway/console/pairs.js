// Converts between maps and the `KEY=VALUE` lines in which users edit them.
//
// A value that has several lines is written on one line, as a JSON string. So is a value that looks
// exactly like such a string. All other values are taken literally, including any quotes, so
// `parsePairs` returns every value just as `formatPairs` was given it.

/** @param {Record<string, string>} pairs */
export function formatPairs(pairs) {
  return Object.entries(pairs)
    .map(([key, value]) => `${key}=${quote(value)}`)
    .join("\n");
}

/**
 * Parses `KEY=VALUE` lines. It skips blank lines, and throws if any other line has no `=`.
 * @param {string} text
 * @returns {Record<string, string>}
 */
export function parsePairs(text) {
  const entries = text.split("\n").flatMap((line, index) => {
    if (line.trim() === "") return [];
    const separator = line.indexOf("=");
    if (separator < 0) throw new Error(`Line ${index + 1} has no “=”; write each as KEY=VALUE.`);
    const key = line.slice(0, separator).trim();
    const value = unquote(line.slice(separator + 1));
    return [[key, value]];
  });
  return Object.fromEntries(entries);
}

/**
 * Parses `KEY=VALUE` lines and trims the values, because a label with a stray space would not
 * match its selectors.
 * @param {string} text
 * @returns {Record<string, string>}
 */
export function parseLabels(text) {
  const entries = Object.entries(parsePairs(text));
  return Object.fromEntries(entries.map(([key, value]) => [key, value.trim()]));
}

/** @param {string} text */
export function nonBlankLines(text) {
  return text.split("\n").filter((line) => line.trim() !== "");
}

/**
 * @param {string} value
 * @returns {boolean}
 */
function needsQuotes(value) {
  return /[\n\r]/.test(value) || unquote(value) !== value;
}

/** @param {string} value */
function quote(value) {
  return needsQuotes(value) ? JSON.stringify(value) : value;
}

/**
 * @param {string} text
 * @returns {string}
 */
function unquote(text) {
  if (!text.startsWith('"')) return text;
  try {
    const value = JSON.parse(text);
    return needsQuotes(value) ? value : text;
  } catch {
    // The text is not a JSON string, so its quote is part of the value.
    return text;
  }
}
