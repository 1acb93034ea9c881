// Show one series of media at a step. The stored shapes are described in tracking/media.py.
import { Refusal, get, newestOnly, url } from "../../lib/api.js";
import { colour, escape, plot } from "../../lib/charts/plot.js";
import { fill, h } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { inPortions } from "../../lib/parts.js";
import { plainTable } from "../../lib/table.js";
import { confined } from "./figures.js";

const MOST_IMAGES_AT_A_STEP = 64;
const MOST_LABELLED_CLASSES = 16;
const DRAWERS = { histogram, table: rowsOfTable, confusion_matrix: confusionMatrix, figure };

/** `show(series, step)` shows what it last logged up to that step. */
export function viewer(kind, name) {
  const [caption, body, note] = [h("figcaption"), h("div"), h("p.muted")];
  const load = newestOnly((id) => get(`media/${id}`));
  let shown = null;

  async function show({ steps, ids }, wanted) {
    const last = steps.findLastIndex((step) => step <= wanted);
    const remark = last < 0 ? "nothing yet" : steps[last] !== wanted && `from step ${steps[last]}`;
    fill(caption, name, remark && h("span.muted", ` (${remark})`));
    body.style.visibility = note.style.visibility = last < 0 ? "hidden" : "";
    if (last < 0 || ids[last] === shown) return;
    shown = ids[last];
    if (kind === "image") return images(body, note, ids.slice(steps.indexOf(steps[last]), last + 1), name);
    try {
      fill(note, await DRAWERS[kind](body, await load(shown)));
    } catch (error) {
      shown = null;
      fill(note, error instanceof Refusal ? error.message : `This cannot be drawn: ${error.message}`);
    }
  }
  return { element: h("figure", caption, body, note), show };
}

/** An `img` keeps its picture until the next has arrived, so reusing it avoids a flash. */
function images(body, note, ids, name) {
  const some = ids.slice(-MOST_IMAGES_AT_A_STEP);
  if (body.children.length !== some.length) fill(body, some.map(() => h("button.picture", { onclick: enlarge }, h("img", { alt: name, onload }))));
  body.querySelectorAll("img").forEach((image, index) => (image.src = url(`media/${some[index]}`)));
  fill(note, ids.length > some.length && `The last ${some.length} of ${ids.length} at this step.`);
}

const onload = ({ target }) => target.classList.toggle("coarse", target.naturalWidth < Math.max(target.clientWidth, 200));

function enlarge({ currentTarget }) {
  const image = currentTarget.firstChild.cloneNode();
  const buttons = h("form.row", { method: "dialog" }, h("h2.grow", image.alt), h("a.button", { href: image.src, download: true }, "Download"), h("button", { autofocus: true }, "Close"));
  const dialog = h("dialog.enlarged", { "aria-label": image.alt, onclose: () => dialog.remove() }, h(".stack", buttons, image));
  document.body.append(dialog);
  dialog.showModal();
}

const untagged = (cell) => (cell?.$float ? Number(cell.$float) : cell);

async function histogram(body, { counts, edges, labels, nan, negative_infinity, positive_infinity }) {
  const bounds = edges?.map(untagged);
  const bars = { type: "bar", y: counts.map(untagged), marker: { color: colour(0) }, hovertemplate: "%{customdata}: %{y}<extra></extra>" };
  if (bounds) {
    bars.x = counts.map((_, i) => bounds[i] / 2 + bounds[i + 1] / 2);
    bars.width = counts.map((_, i) => bounds[i + 1] - bounds[i]);
  }
  bars.customdata = counts.map((_, i) => (labels ? escape(labels[i]) : bounds ? `${format.value(bounds[i])} to ${format.value(bounds[i + 1])}` : i));
  await plot(body, [bars], { xaxis: labels ? { tickvals: bars.x ?? [...labels.keys()], ticktext: labels.map(escape) } : {} });
  const leftOut = Object.entries({ NaN: nan, "−∞": negative_infinity, "+∞": positive_infinity }).filter(([, count]) => count);
  return leftOut.length > 0 && `Not shown: ${leftOut.map(([what, count]) => `${format.count(count)} × ${what}`).join(", ")}.`;
}

function rowsOfTable(body, { columns, rows }) {
  const isNumeric = columns.map((_, index) => rows.length > 0 && typeof untagged(rows[0][index]) === "number");
  const cell = (given, index) => {
    const value = untagged(given);
    return h("td", { class: isNumeric[index] && "number", title: typeof value === "object" ? format.value(value) : String(value) }, format.value(value));
  };
  const frame = plainTable("Logged table", columns.map((name, index) => h("th", { class: isNumeric[index] && "number" }, name)), []);
  const [show, more] = inPortions(200, (some) => fill(frame.querySelector("tbody"), some.map((row) => h("tr", row.map(cell)))));
  show(rows);
  frame.append(more);
  fill(body, frame);
  return format.count(rows.length, "row");
}

/** Shaded by each cell's share of its row, so that a rare class's mistakes show too. */
async function confusionMatrix(body, { matrix, labels }) {
  const counts = matrix.map((row) => row.map(untagged));
  const shares = counts.map((row) => {
    const total = row.reduce((sum, count) => sum + (count || 0), 0);
    return row.map((count) => (total ? count / total : 0));
  });
  const isSmall = Math.max(counts.length, counts[0]?.length ?? 0) <= MOST_LABELLED_CLASSES;
  const names = labels?.map(escape);
  const name = (index) => names?.[index] ?? index;
  const cells = {
    type: "heatmap",
    z: shares,
    zmin: 0,
    zmax: 1,
    text: counts.map((row) => row.map(format.value)),
    hovertext: counts.map((row, actual) => row.map((_, predicted) => `${name(actual)}, predicted as ${name(predicted)}`)),
    hovertemplate: "%{hovertext}: %{text} (%{z:.1%})<extra></extra>",
    texttemplate: isSmall ? "%{text}" : "",
    colorscale: [[0, "var(--sunken)"], [1, "var(--accent)"]],
    showscale: false,
    xgap: Number(isSmall),
    ygap: Number(isSmall),
  };
  const ticks = names && names.length <= 40 ? { tickvals: [...names.keys()], ticktext: names } : { dtick: isSmall ? 1 : undefined };
  const axis = (text) => ({ title: { text }, showgrid: false, zeroline: false, ...ticks });
  await plot(body, [cells], { xaxis: axis("Predicted"), yaxis: { ...axis("True"), autorange: "reversed" } });
}

async function figure(body, stored) {
  const { traces, layout, leftOut } = confined(stored);
  body.hidden = !traces.length;
  if (traces.length) await plot(body, traces, { showlegend: traces.length > 1, ...layout });
  return leftOut.length > 0 && `Not shown here: ${leftOut.join(", ")}. The client's trial.figure() gives the whole figure.`;
}
