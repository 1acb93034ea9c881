// The columns that the lists of experiments and of trials share.
import { badge, h } from "../dom.js";
import * as format from "../format.js";
import { tagsCell, timeCell, valueCell } from "../table.js";

const isNumber = (value) => typeof value === "number" || /^(NaN|-?Infinity)$/.test(value);

export const ID = { label: "ID", sort: "id", number: true, class: "snug", cell: (row) => h("span.muted", row.id) };

export const PROJECT = {
  label: "Project",
  sort: "project",
  cell: (row) => h("span", { title: `${row.workspace} / ${row.project}` }, row.project),
};

export const STATE = {
  label: "State",
  sort: "state",
  cell: ({ state, progress }) => [
    badge(state),
    ["RUNNING", "PAUSED"].includes(state) && progress > 0 && h("span.muted", ` ${Math.floor(progress * 100)}%`),
  ],
};

export const CREATED = { label: "Created", sort: "created", cell: (row) => timeCell(row.created) };

export const DURATION = {
  label: "Duration",
  number: true,
  cell: ({ created, ended }) => ended != null && h("span.muted", format.duration(ended - created)),
};

export const named = (href, row) => [h("a.name", { href, title: row.description || row.name }, row.name), tagsCell(row.labels)];

/** For a field such as `hparams.lr` or `min(validation.loss)`. */
export function valueColumn(field, rows) {
  const [, statistic, path] = field.match(/^(min|max)\((.*)\)$/s) ?? [null, "", field];
  const [, group, name] = path.match(/^("(?:[^"\\]|\\.)*"|[^.]*)\.(.*)$/s);
  const unquoted = (text) => text.replace(/^"(.*)"$/s, (_, inner) => inner.replace(/\\(.)/gs, "$1"));
  const values = rows.map((row) => row.values[field]).filter((value) => value != null);
  const [, section = "hparam", leaf] = unquoted(name).match(/^(?:(.+)\.)?(.*)$/s);
  return {
    label: group === "hparams" ? leaf : unquoted(name),
    above: group === "hparams" ? section : `${statistic} ${unquoted(group)}`.trim(),
    sort: field,
    number: values.every(isNumber),
    class: "value",
    cell: (row) => valueCell(row.values[field]),
  };
}
