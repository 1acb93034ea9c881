// Tables, and the cells that many of them have.
import { h } from "./dom.js";
import * as format from "./format.js";
import { redraw } from "./live.js";

/** A table that is drawn once, in a frame that the keyboard can scroll. */
export const plainTable = (label, headings, rows) =>
  h(".table-frame", { role: "region", "aria-label": label, tabindex: 0 }, h("table", { "aria-label": label }, h("thead", h("tr", headings)), h("tbody", rows)));

/**
 * One that can be shown again and again: only cells that differ are touched, so focus, selection
 * and scrolling survive.
 *
 * A column is `{label, cell(row, index), number, sort, above}`. `sort` is the field that its heading
 * gives to `onSort`, and `above` a small line over the label.
 *
 * Returns the element, with `show(columns, rows, sort)`. A sort is a field, with `-` to reverse it.
 */
export function table(label, { keyOf = (row, index) => row.id ?? index, onSort } = {}) {
  const element = plainTable(label, [], []);
  const [head, body] = element.querySelectorAll("tr, tbody");
  let lines = new Map();

  function show(columns, rows, sort = "") {
    const focused = document.activeElement;
    const heading = head.contains(focused) ? focused.closest("th").cellIndex : null;
    redraw(head, columns.map((column) => headingOf(column, sort, onSort)));
    lines = new Map(rows.map(keyOf).map((key) => [key, lines.get(key) ?? h("tr")]));
    const wanted = [...lines.values()];
    for (const line of [...body.rows]) if (!wanted.includes(line)) line.remove();
    wanted.forEach((line, index) => {
      redraw(line, columns.map((column) => h("td", { class: classOf(column) }, column.cell(rows[index], index))));
      if (body.rows[index] !== line) body.insertBefore(line, body.rows[index] ?? null);
    });
    const again = focused.isConnected ? focused : head.cells[heading]?.querySelector("button");
    if (again !== document.activeElement) again?.focus({ preventScroll: true });
    return element;
  }

  return Object.assign(element, { show });
}

/** Short, with the whole value on hover. */
export const valueCell = (value) =>
  value != null && h("span", { title: typeof value === "object" ? JSON.stringify(value) : value }, format.value(value));

export const timeCell = (seconds) => h("span.muted", { title: format.moment(seconds) }, format.ago(seconds));

export const tagsCell = (labels) => h("span.tags", labels.map((label) => h("span.tag", label)));

const classOf = (column) => [column.number && "number", column.class].filter(Boolean).join(" ") || null;

function headingOf(column, sort, onSort) {
  const text = h("span.heading", column.above && h("small", column.above), column.label);
  const attributes = { scope: "col", class: classOf(column) };
  if (!column.sort || !onSort) return h("th", attributes, text);
  const direction = { [column.sort]: "ascending", [`-${column.sort}`]: "descending" }[sort];
  const onclick = () => onSort(column.sort);
  return h("th", { ...attributes, "aria-sort": direction }, h("button", { onclick, title: `Sort by ${column.sort}` }, text));
}
