// Exports rows as a CSV file.

import { send } from "../bus.js";

/** @import {CellValue} from "./table.js" */

/**
 * Records the export in the audit trail, and then has the browser save the file.
 * @param {string} name What the rows are, such as `node pools`.
 * @param {string[]} header
 * @param {CellValue[][]} rows
 */
export async function downloadCsv(name, header, rows) {
  const recordExport = { what: `${name}, in the console`, format: "csv", rows: rows.length };
  await send({ recordExport });

  const text = [header, ...rows].map(formatRow).join("");
  const url = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  const link = document.createElement("a");
  link.href = url;
  link.download = `${name.replaceAll(" ", "-")}.csv`;
  link.click();
  URL.revokeObjectURL(url);
}

/** @param {CellValue[]} row */
function formatRow(row) {
  return `${row.map(formatCell).join(",")}\n`;
}

/** @param {CellValue} value */
function formatCell(value) {
  if (typeof value !== "string") return String(value ?? "");
  // A spreadsheet would run text that starts like a formula. An apostrophe in front prevents that.
  const looksLikeFormula = /^\s*[=+\-@]/.test(value);
  const text = looksLikeFormula ? `'${value}` : value;
  return `"${text.replaceAll('"', '""')}"`;
}
