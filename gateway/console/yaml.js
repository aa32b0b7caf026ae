// Writes YAML, for showing specs and editing manifests. The gateway does the parsing.

const SIMPLE_WORD = /^[a-z][\w./-]*$/i;

/** A YAML parser may read these words as a boolean or as null. */
const KEYWORD = /^(true|false|null|yes|no|on|off|y|n)$/i;

/**
 * Formats a value as YAML, leaving out the fields that are null or undefined. A string is quoted
 * unless YAML could take it for nothing else.
 * @param {unknown} value
 * @param {string} [indent] Goes before every line but the first.
 * @returns {string}
 */
export function toYaml(value, indent = "") {
  if (typeof value === "string" && SIMPLE_WORD.test(value) && !KEYWORD.test(value)) return value;
  // JSON is valid YAML, so it serves for the other scalars and for empty collections.
  if (typeof value !== "object" || value === null) return JSON.stringify(value);
  const entries = Object.entries(value).filter(([, item]) => item != null);
  if (entries.length === 0) return JSON.stringify(value);

  const innerIndent = `${indent}  `;
  const lines = entries.map(([key, item]) => {
    const text = toYaml(item, innerIndent);
    if (Array.isArray(value)) return `- ${text}`;
    const isBlock = typeof item === "object" && Object.keys(item).length > 0;
    const separator = isBlock ? `\n${innerIndent}` : " ";
    return `${toYaml(key)}:${separator}${text}`;
  });
  return lines.join(`\n${indent}`);
}
