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
 * In its two largest units.
 * @type {(seconds: number) => string}
 */
export function duration(seconds) {
  const counts = [seconds / 86400, (seconds / 3600) % 24, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  const first = counts.findIndex((count) => count > 0);
  const parts = counts.map((count, place) => (count && place <= first + 1 ? count + "dhms"[place] : ""));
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
    .map((pair) => pair.join("="))
    .join("\n");

/**
 * From lines of `KEY=VALUE`.
 * @type {(text: string) => Record<string, string>}
 */
export function readPairs(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  const bare = lines.findIndex((line) => !line.includes("="));
  if (bare >= 0) throw new Error(`Line ${bare + 1} has no “=”; write each as KEY=VALUE.`);
  return Object.fromEntries(
    lines.map((line) => [line.slice(0, line.indexOf("=")).trim(), line.slice(line.indexOf("=") + 1)]),
  );
}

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
