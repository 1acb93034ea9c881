// How the metric depends on each hyperparameter that varies.
import { get } from "../../lib/api.js";
import { escape, plot } from "../../lib/charts/plot.js";
import { card, empty, fill, h } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { redraw, watch } from "../../lib/live.js";
import { inPortions } from "../../lib/parts.js";
import * as state from "../../lib/state.js";
import { axisOf, labelOf } from "./axes.js";
import { parallelCoordinates } from "./parallel.js";

const MOST_TRIALS = 2000;
const MOST_LINKS = 8;
// From the best to the worst. Each can be seen on both themes' backgrounds.
const RAMP = ["#2f6df0", "#1f9fd0", "#27b599", "#8fb84a", "#e0a52b", "#e8793a"];
const UNRANKED = "#8a93a5";

export default async function (panel, signal, experiment) {
  const brushes = new Map(state.getAll("range").map(parseRange).filter(Boolean));
  const parallel = parallelCoordinates(brushes, onBrush);
  const [selection, grid, charts] = [h(".row.selection"), h(".grid"), new Map()];
  let [axes, hparams, metric, trials, total] = [[], [], null, [], 0];

  const [showScatters, more] = inPortions(9, (some) => {
    for (const { name } of some) if (!charts.has(name)) charts.set(name, h(".scatter"));
    if (some.some(({ name }, index) => grid.children[index]?.lastChild !== charts.get(name))) {
      fill(grid, some.map(({ name }) => h("section.card", h("h3", metric.name, h("span.muted", " against "), name), charts.get(name))));
    }
    return Promise.all(some.map((axis) => scatter(charts.get(axis.name), axis, metric, trials, parallel.isKept)));
  });

  function onBrush() {
    state.set({ range: [...brushes].map(([name, range]) => `${range.join(":")}:${name}`) });
    return draw();
  }

  function draw() {
    parallel.show(axes, trials);
    const kept = trials.filter(parallel.isKept);
    const amount = kept.length < total ? `${format.count(kept.length)} of ${format.count(total, "trial")}` : format.count(total, "trial");
    redraw(
      selection,
      h("span.muted", amount, trials.length < total && ` (only the best ${format.count(trials.length)} are drawn)`),
      h("span.row", kept.slice(0, MOST_LINKS).map(({ id }) => h("a", { href: `trials/${id}` }, `Trial ${id}`)), kept.length > MOST_LINKS && "…"),
      brushes.size > 0 && h("span.row.end", kept.length > 0 && compareLink(kept), h("button.small", { onclick: () => (brushes.clear(), onBrush()) }, "Clear ranges")),
    );
    return showScatters(metric ? hparams : []);
  }

  const key = h("span.ramp.end", "best", h("i", { style: `background: linear-gradient(to right, ${RAMP})` }), "worst");
  const chart = card(null, h(".row", h("h2", "Parallel coordinates"), h("span.muted", "Drag along an axis to keep a range. A line leads to its trial."), key), parallel.element, selection);

  function take(ranking) {
    const ranked = ranking.trials.filter((trial) => trial.best_validation !== null).length;
    // By rank, since one diverged trial would give all the others the same colour.
    trials = ranking.trials.map((trial, rank) => ({ ...trial, colour: rank < ranked ? RAMP[Math.round((rank / Math.max(ranked - 1, 1)) * (RAMP.length - 1))] : UNRANKED }));
    total = ranking.total;
    const names = new Set(trials.flatMap((trial) => Object.keys(trial.hparams)));
    hparams = [...names].map((name) => axisOf(name, trials, (trial) => trial.hparams[name], ranking.logarithmic.includes(name))).filter((axis) => axis.varies);
    metric = ranked ? axisOf(`best ${experiment.metric}`, trials, (trial) => trial.best_validation ?? undefined) : null;
    axes = [...hparams, metric].filter(Boolean);
    key.hidden = !metric;
    if (!hparams.length) return fill(panel, empty("No hyperparameter varies", "Its trials so far all have the same values."));
    if (!chart.isConnected) fill(panel, chart, grid, more);
    return draw();
  }

  await watch(experiment, () => get(`experiments/${experiment.id}/ranking`, { limit: MOST_TRIALS }), take, { signal });
}

function parseRange(text) {
  const [low, high, ...name] = text.split(":");
  return Number(low) <= Number(high) && [name.join(":"), [Number(low), Number(high)]];
}

function compareLink(trials) {
  const best = trials.slice(0, MOST_LINKS);
  const query = new URLSearchParams(best.map(({ id }) => ["trial", id]));
  return h("a.button.small", { href: `compare?${query}` }, best.length < trials.length ? `Compare the best ${best.length}` : "Compare");
}

async function scatter(element, across, up, trials, isKept) {
  const shown = trials.filter((trial) => across.place(trial) !== null && up.place(trial) !== null).reverse();
  const along = (axis) => shown.map(axis.kind === "categorical" ? axis.place : axis.valueOf);
  const reading = (axis, trial) => escape(`${axis.name}: ${axis.kind === "categorical" ? labelOf(axis.valueOf(trial)) : format.value(axis.valueOf(trial))}`);
  const points = {
    mode: "markers",
    x: along(across),
    y: along(up),
    customdata: shown.map(({ id }) => id),
    hoverinfo: "text",
    text: shown.map((trial) => `<b>Trial ${trial.id}</b><br>${reading(across, trial)}<br>${reading(up, trial)}`),
    marker: { size: shown.length > 100 ? 6 : 9, line: { width: 0 }, color: shown.map(({ colour }) => colour), opacity: shown.map((trial) => (isKept(trial) ? 0.9 : 0.12)) },
  };
  await plot(element, [points], { hovermode: "closest", uirevision: 1, xaxis: plotlyAxis(across), yaxis: plotlyAxis(up) });
  element.removeAllListeners?.("plotly_click");
  element.on?.("plotly_click", ({ points: [{ customdata: id }] }) => location.assign(`trials/${id}`));
}

function plotlyAxis({ kind, ticks, high }) {
  if (kind === "linear") return {};
  const ticktext = ticks.map(([, label]) => escape(label));
  if (kind === "log") return { type: "log", ticktext, tickvals: ticks.map(([power]) => 10 ** power) };
  return { range: [-0.5, high + 0.5], ticktext, tickvals: ticks.map(([index]) => index) };
}
