// A table that can be shown again and again: only cells that differ are touched, so focus,
// selection and scrolling survive.
import { h } from "./dom.js";
import * as format from "./format.js";

/**
 * A column is `{label, cell(row, index), number, sort, above}`. `sort` is the field that its heading
 * gives to `onSort`, and `above` a small line over the label.
 *
 * Returns the element, with `show(columns, rows, sort)`. A sort is a field, with `-` to reverse it.
 */
export function table(label, { keyOf = (row, index) => row.id ?? index, onSort } = {}) {
  const [head, body] = [h("tr"), h("tbody")];
  let lines = new Map();

  function show(columns, rows, sort = "") {
    const focused = document.activeElement;
    const heading = head.contains(focused) ? focused.closest("th").cellIndex : null;
    update(head, columns.map((column) => headingOf(column, sort, onSort)));
    lines = new Map(rows.map(keyOf).map((key) => [key, lines.get(key) ?? h("tr")]));
    const wanted = [...lines.values()];
    for (const line of [...body.rows]) if (!wanted.includes(line)) line.remove();
    wanted.forEach((line, index) => {
      update(line, columns.map((column) => h("td", { class: classOf(column) }, column.cell(rows[index], index))));
      if (body.rows[index] !== line) body.insertBefore(line, body.rows[index] ?? null);
    });
    const again = focused.isConnected ? focused : head.cells[heading]?.querySelector("button");
    if (again !== document.activeElement) again?.focus({ preventScroll: true });
    return element;
  }

  const inner = h("table", { "aria-label": label }, h("thead", head), body);
  const element = Object.assign(h(".table-frame", { role: "region", "aria-label": label, tabindex: 0 }, inner), { show });
  return element;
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

function update(line, cells) {
  while (line.cells.length > cells.length) line.lastChild.remove();
  cells.forEach((cell, index) => {
    if (!line.cells[index]) line.append(cell);
    else if (!line.cells[index].isEqualNode(cell)) line.cells[index].replaceWith(cell);
  });
}
