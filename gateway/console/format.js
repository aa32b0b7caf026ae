// Formats values for people to read, in the same words as the command line.

/** The prefixes of the units of size, by their power of 1000 or 1024. */
const SIZE_PREFIXES = ["", "K", "M", "G", "T", "P"];
const MAX_SIZE_POWER = SIZE_PREFIXES.length - 1;

/**
 * @param {number} value
 * @param {number} [maxDecimals]
 */
export function formatNumber(value, maxDecimals = 2) {
  return value.toLocaleString("en", { maximumFractionDigits: maxDecimals });
}

/** @param {number} percent From 0 to 100. */
export function formatPercent(percent) {
  return `${formatNumber(percent, 0)}%`;
}

/**
 * Formats a count with its noun, as in `1 node` or `2 nodes`.
 * @param {number} count
 * @param {string} noun
 */
export function formatCount(count, noun) {
  const ending = count === 1 ? "" : "s";
  return `${formatNumber(count)} ${noun}${ending}`;
}

/**
 * Formats a size in binary units, rounded, as in `1.5Gi`.
 * @param {number} bytes
 */
export function formatBytes(bytes) {
  const power = Math.min(MAX_SIZE_POWER, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const unit = power === 0 ? "" : `${SIZE_PREFIXES[power]}i`;
  return formatNumber(bytes / 1024 ** power, 1) + unit;
}

/**
 * Formats a size in the largest unit that needs no rounding, so that a user can save the text
 * again without changing the size.
 * @param {number} bytes
 */
export function formatExactBytes(bytes) {
  if (bytes <= 0) return String(bytes);
  for (let power = MAX_SIZE_POWER; power > 0; power--) {
    const prefix = SIZE_PREFIXES[power];
    if (bytes % 1024 ** power === 0) return `${bytes / 1024 ** power}${prefix}i`;
    if (bytes % 1000 ** power === 0) return `${bytes / 1000 ** power}${prefix}`;
  }
  return String(bytes);
}

/**
 * Formats a duration in its largest units, as in `2h 5m`.
 * @param {number} seconds
 * @param {number} [maxUnits]
 */
export function formatDuration(seconds, maxUnits = 2) {
  const parts = [
    { unit: "d", count: Math.floor(seconds / 86400) },
    { unit: "h", count: Math.floor((seconds / 3600) % 24) },
    { unit: "m", count: Math.floor((seconds / 60) % 60) },
    { unit: "s", count: Math.floor(seconds % 60) },
  ];
  const first = parts.findIndex((part) => part.count > 0);
  if (first < 0) return "0s";
  return parts
    .slice(first, first + maxUnits)
    .filter((part) => part.count > 0)
    .map((part) => `${part.count}${part.unit}`)
    .join(" ");
}

/**
 * Formats a time as `2026-03-01 12:00:00`, in the browser's time zone.
 * @param {string | number} time
 */
export function formatTime(time) {
  // The Swedish locale writes dates in the order of ISO 8601.
  return new Date(time).toLocaleString("sv");
}

/**
 * Formats a time as `2026-03-01`, in the browser's time zone.
 * @param {number} timeMs
 */
export function formatDate(timeMs) {
  return new Date(timeMs).toLocaleDateString("sv");
}

/** Compares two strings so that `node-2` comes before `node-10`. */
export const compareNaturally = new Intl.Collator("en", { numeric: true }).compare;

/** @param {string} text */
export function capitalize(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/**
 * Turns a message from a service, which has no capital and no full stop, into a sentence.
 * @param {string} message
 */
export function asSentence(message) {
  return `${capitalize(message)}.`;
}

/**
 * Formats a command as it would be typed into a shell. A string is a command line already.
 * @param {string[] | string | undefined} command
 */
export function formatCommandLine(command) {
  if (typeof command === "string") return command;
  return (command ?? []).map(quoteForShell).join(" ");
}

/** @param {string} word */
function quoteForShell(word) {
  if (/^[\w@%+=:,./-]+$/.test(word)) return word;
  const escaped = word.replaceAll("'", `'"'"'`);
  return `'${escaped}'`;
}
