// Tables. `plainTable` only shows its rows. `dataTable` adds searching, sorting, paging and export,
// and keeps their state in the URL parameters `q`, `sort` and `page`, so a page can have only one.

import { h } from "../dom.js";
import { compareNaturally, formatNumber } from "../format.js";
import { param, setParams } from "../location.js";
import { button, emptyState, searchBox } from "./basics.js";
import { downloadCsv } from "./csv.js";
import { showError } from "./dialog.js";

/** @import {Child, VElement} from "../dom.js" */

const ROWS_PER_PAGE = 50;

/** @typedef {string | number | null | undefined} CellValue */

/**
 * The value of a table's first column is also the key that identifies a row between renders.
 * @template Row
 * @typedef {object} Column
 * @property {string} label
 * @property {(row: Row) => CellValue} value What is searched, sorted and exported.
 * @property {(row: Row) => Child} [render] What is shown. If it gives null, the value is shown.
 */

/**
 * @template Row
 * @typedef {object} PlainTableOptions
 * @property {(row: Row) => Child} [actions] The buttons at the end of a row.
 * @property {(label: string, className: string | null) => VElement} [heading]
 */

/**
 * @template Row
 * @typedef {object} DataTable
 * @property {string} name What the rows are, such as `node pools`.
 * @property {Row[]} rows
 * @property {Column<Row>[]} columns
 * @property {Child} emptyMessage What is shown if there are no rows even without a search.
 * @property {Child} [filters] Further controls for the toolbar.
 * @property {(row: Row) => Child} [actions] The buttons at the end of a row.
 * @property {() => Promise<Row[]>} [fetchRows] Fetches current rows for an export. It is needed
 *   where `rows` may lag behind the filters.
 */

/**
 * @template Row
 * @param {Row[]} rows
 * @param {Column<Row>[]} columns
 * @param {PlainTableOptions<Row>} [options]
 */
export function plainTable(rows, columns, { actions, heading = plainHeading } = {}) {
  const classNames = columns.map((column) => {
    const isNumeric = rows.some((row) => typeof column.value(row) === "number");
    return isNumeric ? "number" : null;
  });
  const headings = columns.map((column, index) => heading(column.label, classNames[index]));
  const headRow = h("tr", null, headings, actions && h("th", { "aria-label": "Actions" }));
  const bodyRows = rows.map((row) =>
    h(
      "tr",
      { key: columns[0].value(row) },
      columns.map((column, index) => h("td", { class: classNames[index] }, cell(row, column))),
      actions && h("td.actions", null, actions(row)),
    ),
  );
  const table = h("table", null, h("thead", null, headRow), h("tbody", null, bodyRows));
  return h(".scroll", null, table);
}

/**
 * @template Row
 * @param {Row} row
 * @param {Column<Row>} column
 * @returns {Child}
 */
function cell(row, column) {
  const rendered = column.render?.(row);
  if (rendered != null) return rendered;
  const value = column.value(row);
  if (typeof value === "number") return formatNumber(value);
  return value || h("span.quiet", null, "–");
}

/**
 * @param {string} label
 * @param {string | null} className
 */
function plainHeading(label, className) {
  return h("th", { class: className }, label);
}

/**
 * Shows a heading that sorts by its column. The parameter `sort` holds the column's label, with
 * a `-` in front for descending order.
 * @param {string} label
 * @param {string | null} className
 */
function sortableHeading(label, className) {
  const descendingSort = `-${label}`;
  let order;
  if (param("sort") === label) order = "ascending";
  if (param("sort") === descendingSort) order = "descending";
  const nextSort = order === "ascending" ? descendingSort : label;
  const sortButton = button(label, () => setParams({ sort: nextSort, page: null }));
  return h("th", { "aria-sort": order, class: className }, sortButton);
}

/**
 * @template Row
 * @param {DataTable<Row>} table
 * @returns {Child}
 */
export function dataTable({ name, rows, columns, emptyMessage, filters, actions, fetchRows }) {
  const selection = { search: param("q"), sort: param("sort") };
  const selectedRows = selectRows(rows, columns, selection);
  const paging = currentPaging(selectedRows.length);

  async function exportRows() {
    const currentRows = fetchRows ? await fetchRows() : rows;
    const header = columns.map((column) => column.label);
    const values = selectRows(currentRows, columns, selection).map((row) => valuesOf(row, columns));
    await downloadCsv(name, header, values);
  }

  const toolbar = h(
    ".toolbar",
    null,
    searchBox("q", `Search ${name}`),
    filters,
    h(".spacer"),
    selectedRows.length > 0 && button("Export CSV", () => exportRows().catch(showError)),
  );
  let contents;
  if (selectedRows.length > 0) {
    const pageRows = selectedRows.slice(paging.start, paging.end);
    contents = plainTable(pageRows, columns, { actions, heading: sortableHeading });
  } else {
    contents = emptyState(rows.length > 0 ? "Nothing matches the search." : emptyMessage);
  }
  return [toolbar, h("section.card.flush", null, contents), paging.pageCount > 1 && pager(paging)];
}

/**
 * @template Row
 * @param {Row} row
 * @param {Column<Row>[]} columns
 */
function valuesOf(row, columns) {
  return columns.map((column) => column.value(row));
}

/**
 * Returns the rows that match the search, in the chosen order.
 * @template Row
 * @param {Row[]} rows
 * @param {Column<Row>[]} columns
 * @param {{search: string, sort: string}} selection
 */
function selectRows(rows, columns, { search, sort }) {
  const matching = rows.filter((row) => {
    const text = valuesOf(row, columns).join("\n");
    return text.toLowerCase().includes(search.toLowerCase());
  });
  const sortLabel = sort.replace(/^-/, "");
  const sortColumn = columns.find((column) => column.label === sortLabel);
  if (!sortColumn) return matching;
  const direction = sort.startsWith("-") ? -1 : 1;
  return matching.sort((a, b) => direction * compare(sortColumn.value(a), sortColumn.value(b)));
}

/**
 * @param {CellValue} a
 * @param {CellValue} b
 */
function compare(a, b) {
  if (typeof a === "number" && typeof b === "number") return a - b;
  return compareNaturally(String(a ?? ""), String(b ?? ""));
}

/**
 * @typedef {object} Paging
 * @property {number} page The first page is 1.
 * @property {number} pageCount
 * @property {number} rowCount
 * @property {number} start The index of the page's first row.
 * @property {number} end The index after the page's last row.
 */

/**
 * @param {number} rowCount
 * @returns {Paging}
 */
function currentPaging(rowCount) {
  const pageCount = Math.ceil(rowCount / ROWS_PER_PAGE);
  const requestedPage = Math.floor(Number(param("page"))) || 1;
  const page = Math.max(1, Math.min(requestedPage, pageCount));
  const start = (page - 1) * ROWS_PER_PAGE;
  const end = Math.min(start + ROWS_PER_PAGE, rowCount);
  return { page, pageCount, rowCount, start, end };
}

/** @param {Paging} paging */
function pager({ page, pageCount, rowCount, start, end }) {
  /**
   * @param {string} label
   * @param {number} targetPage
   */
  function pageButton(label, targetPage) {
    const disabled = targetPage < 1 || targetPage > pageCount;
    return h("button", { disabled, onclick: () => setParams({ page: targetPage }) }, label);
  }

  return h(
    ".toolbar.pager",
    null,
    `${formatNumber(start + 1)}–${formatNumber(end)} of ${formatNumber(rowCount)}`,
    pageButton("Previous", page - 1),
    pageButton("Next", page + 1),
  );
}
