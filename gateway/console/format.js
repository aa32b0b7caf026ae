// Values as people read them, in the command line's words.

/** @type {(value: number, digits?: number) => string} */
export const number = (value, digits = 2) => value.toLocaleString("en", { maximumFractionDigits: digits });

/** @type {(value: number) => string} */
export const percent = (value) => `${number(value, 0)}%`;

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(count: number) => string} */
export function bytes(count) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return number(count / 1024 ** power, 1) + ["", "Ki", "Mi", "Gi", "Ti", "Pi"][power];
}

/**
 * For a size that someone has set: in the largest unit that loses nothing, so that it can be saved again.
 * @type {(count: number) => string}
 */
export function exactBytes(count) {
  for (let power = 5; power > 0 && count > 0; power--) {
    const prefix = "KMGTP"[power - 1];
    if (count % 1024 ** power === 0) return `${count / 1024 ** power}${prefix}i`;
    if (count % 1000 ** power === 0) return `${count / 1000 ** power}${prefix}`;
  }
  return String(count);
}

/**
 * In its two largest units, unless more are asked for.
 * @type {(seconds: number, units?: number) => string}
 */
export function duration(seconds, units = 2) {
  const counts = [seconds / 86400, (seconds / 3600) % 24, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  const first = counts.findIndex((count) => count > 0);
  const parts = counts.map((count, place) => (count && place < first + units ? count + "dhms"[place] : ""));
  return first < 0 ? "0s" : parts.filter(Boolean).join(" ");
}

/**
 * As `2026-03-01 12:00:00`, in the browser's zone.
 * @type {(time: string | number) => string}
 */
export const clock = (time) => new Date(time).toLocaleString("sv");

/** So that `node-2` comes before `node-10`. */
export const naturally = new Intl.Collator("en", { numeric: true }).compare;

/** @type {(text: string) => string} */
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @type {(words: string[] | string | undefined) => string} */
export const commandLine = (words) =>
  typeof words === "string"
    ? words
    : (words ?? [])
        .map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`))
        .join(" ");

/** @type {(pairs: Record<string, string>) => string} */
export const pairLines = (pairs) =>
  Object.entries(pairs)
    .map(([key, value]) => `${key}=${needsQuotes(value) ? JSON.stringify(value) : value}`)
    .join("\n");

/**
 * A value with several lines stands on one, as a JSON string. So does a value that looks just like such a string.
 * @type {(value: string) => boolean}
 */
const needsQuotes = (value) => /[\n\r]/.test(value) || unquoted(value) !== value;

/** @type {(text: string) => string} */
function unquoted(text) {
  if (!text.startsWith('"')) return text;
  try {
    const value = JSON.parse(text);
    return needsQuotes(value) ? value : text;
  } catch {
    return text;
  }
}

/**
 * From lines of `KEY=VALUE`.
 * @type {(text: string) => Record<string, string>}
 */
export function readPairs(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  const bare = lines.findIndex((line) => !line.includes("="));
  if (bare >= 0) throw new Error(`Line ${bare + 1} has no “=”; write each as KEY=VALUE.`);
  return Object.fromEntries(
    lines.map((line) => [line.slice(0, line.indexOf("=")).trim(), unquoted(line.slice(line.indexOf("=") + 1))]),
  );
}

/**
 * The same for labels, where a space around a value would keep it from matching.
 * @type {(text: string) => Record<string, string>}
 */
export const readLabels = (text) =>
  Object.fromEntries(Object.entries(readPairs(text)).map(([key, value]) => [key, value.trim()]));

/**
 * Text is quoted unless YAML could take it for nothing else.
 * @type {(value: unknown, indent?: string) => string}
 */
export function yaml(value, indent = "") {
  const isPlain = typeof value === "string" && /^[a-z][\w./-]*$/i.test(value);
  if (isPlain && !/^(true|false|null|yes|no|on|off|y|n)$/i.test(value)) return value;
  const entries = value && typeof value === "object" ? Object.entries(value).filter(([, own]) => own != null) : [];
  if (!entries.length) return JSON.stringify(value);
  const inner = `${indent}  `;
  const line = (/** @type {[string, unknown]} */ [key, own]) => {
    if (Array.isArray(value)) return `- ${yaml(own, inner)}`;
    const isBlock = typeof own === "object" && Object.keys(own ?? {}).length > 0;
    return `${yaml(key)}:${isBlock ? `\n${inner}` : " "}${yaml(own, inner)}`;
  };
  return entries.map(line).join(`\n${indent}`);
}

/**
 * A spreadsheet would run text that starts like a formula, so that gets an apostrophe in front.
 * @type {(rows: (string | number | null | undefined)[][]) => string}
 */
export function csv(rows) {
  const quoted = (/** @type {string} */ text) => `"${text.replace(/^(?=\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;
  return rows.map((row) => `${row.map((own) => (typeof own === "string" ? quoted(own) : own)).join(",")}\n`).join("");
}
