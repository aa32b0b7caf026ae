// A table that is searched, sorted and paged by the address, and can be exported.

import { send } from "../bus.js";
import { h } from "../dom.js";
import { csv, naturally, number } from "../format.js";
import { adjust, param } from "../location.js";
import { button, empty, search } from "./basics.js";
import { complain } from "./dialog.js";

/** @import {Child, Described} from "../dom.js" */

const PAGE_ROWS = 50;

/** @typedef {string | number | null | undefined} Value */

/**
 * A label; the value that is searched, sorted and exported; and what is shown, if that is something else.
 * @template Row
 * @typedef {[string, (row: Row) => Value, ((row: Row) => Child)?]} Column
 */

/** @type {(a: Value, b: Value) => number} */
const compare = (a, b) =>
  typeof a === "number" && typeof b === "number" ? a - b : naturally(String(a ?? ""), String(b ?? ""));

/**
 * With nothing kept in the address.
 * @template Row
 * @param {Row[]} rows
 * @param {Column<Row>[]} columns
 * @param {{actions?: (row: Row) => Child, heading?: (label: string) => Described}} [extras]
 */
export function grid(rows, columns, { actions, heading = (label) => h("th", null, label) } = {}) {
  const classes = columns.map(([, value]) => (rows.some((row) => typeof value(row) === "number") ? "number" : null));
  const cell = (/** @type {Row} */ row, /** @type {Column<Row>} */ [, value, shown]) => {
    const own = value(row);
    return shown?.(row) ?? (typeof own === "number" ? number(own) : own || h("span.quiet", null, "–"));
  };
  const line = (/** @type {Row} */ row) =>
    h(
      "tr",
      { key: columns[0][1](row) },
      columns.map((column, place) => h("td", { class: classes[place] }, cell(row, column))),
      actions && h("td.actions", null, actions(row)),
    );
  const headings = columns.map(([label], place) => {
    const own = heading(label);
    return { ...own, props: { ...own.props, class: classes[place] } };
  });
  const head = h("tr", null, headings, actions && h("th", { "aria-label": "Actions" }));
  return h(".scroll", null, h("table", null, h("thead", null, head), h("tbody", null, rows.map(line))));
}

/** @type {(what: string, rows: Value[][]) => Promise<void>} */
async function download(what, rows) {
  await send({ recordExport: { what: `${what}, in the console`, format: "csv", rows: rows.length - 1 } });
  const href = URL.createObjectURL(new Blob([csv(rows)], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: `${what.replaceAll(" ", "-")}.csv` }).click();
  URL.revokeObjectURL(href);
}

/** @type {(label: string) => Described} */
function sortable(label) {
  const order = { [label]: "ascending", [`-${label}`]: "descending" }[param("sort")];
  const turn = () => adjust({ sort: order === "ascending" ? `-${label}` : label, page: null });
  return h("th", { "aria-sort": order }, button(label, turn));
}

/**
 * Where the rows may lag behind the filters, `fetchRows` gives the current ones for an export.
 * @template Row
 * @param {{what: string, rows: Row[], columns: Column<Row>[], none: Child, filters?: Child, actions?: (row: Row) => Child, fetchRows?: () => Promise<Row[]>}} table
 */
export function table({ what, rows: all, columns, none, filters, actions, fetchRows = async () => all }) {
  const [wanted, sort] = [param("q").toLowerCase(), param("sort")];
  const values = (/** @type {Row} */ row) => columns.map(([, value]) => value(row));
  const by = columns.find(([label]) => label === sort.replace(/^-/, ""))?.[1];
  /** @type {(candidates: Row[]) => Row[]} */
  const select = (candidates) => {
    const matching = candidates.filter((row) => values(row).join("\n").toLowerCase().includes(wanted));
    return by ? matching.sort((a, b) => compare(by(a), by(b)) * (sort.startsWith("-") ? -1 : 1)) : matching;
  };
  const rows = select(all);

  const pages = Math.ceil(rows.length / PAGE_ROWS);
  const page = Math.max(1, Math.min(Math.floor(Number(param("page"))) || 1, pages));
  const [first, last] = [(page - 1) * PAGE_ROWS, Math.min(page * PAGE_ROWS, rows.length)];
  /** @type {(label: string, to: number) => Described} */
  const turn = (label, to) =>
    h("button", { disabled: to < 1 || to > pages, onclick: () => adjust({ page: to }) }, label);
  const save = () =>
    fetchRows()
      .then((current) => download(what, [columns.map(([label]) => label), ...select(current).map(values)]))
      .catch(complain);
  return [
    h(
      ".toolbar",
      null,
      search("q", `Search ${what}`),
      filters,
      h(".spacer"),
      rows.length > 0 && button("Export CSV", save),
    ),
    h(
      "section.card.flush",
      null,
      rows.length
        ? grid(rows.slice(first, last), columns, { actions, heading: sortable })
        : empty(all.length ? "Nothing matches the search." : none),
    ),
    pages > 1 &&
      h(
        ".toolbar.pager",
        null,
        `${number(first + 1)}–${number(last)} of ${number(rows.length)}`,
        turn("Previous", page - 1),
        turn("Next", page + 1),
      ),
  ];
}
