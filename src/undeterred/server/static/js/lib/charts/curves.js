// Live charts of the series of one trial or of many, with their controls.
import { get, newestOnly, poll } from "../api.js";
import { empty, fill, h } from "../dom.js";
import * as format from "../format.js";
import { arrange, linesOfTrials } from "./arrange.js";
import { Chart } from "./chart.js";
import { Choices, controls } from "./controls.js";
import { legend } from "./legend.js";

export const MOST_TRIALS = 200;
const NAMES_PER_TICK = 2000;
const TICKS_WHEN_IDLE = 10;

/**
 * Returns `{element, show}`. Call `show(trials)` at first and whenever they change; new points
 * arrive by themselves. A trial is `{id, label?, colour?, cohort?}`, and those with the same
 * `cohort` are drawn as one mean and its spread.
 *
 * `groups` says which groups of series to show, as a list or a test; by default all but `system`.
 * `overlay: false` is for a lone trial, whose related series then share a chart.
 * `lead`, a searcher's metric, comes first and wide. `pageSize` charts show before "Show more".
 * `tools` are more controls for the toolbar.
 */
export function curves({ signal, groups, overlay = true, lead, pageSize = 24, tools = [] } = {}) {
  const isWanted = Array.isArray(groups) ? (group) => groups.includes(group) : (groups ?? ((group) => group !== "system"));
  const isSystem = isWanted("system") && !isWanted("training");
  const choices = new Choices(isSystem, render);
  const charts = new Map();
  const [key, grid, footer] = [h("div"), h(".grid.charts"), h("div")];
  const toolbar = controls(choices, { marks: !overlay, tools });
  let [trials, listing, milestones] = [[], { series: [], running: false }, []];
  let [room, ticks, leftOut] = [pageSize, 0, 0];

  const load = newestOnly(async () => {
    if (!trials.length) return [{ series: [], running: false }, []];
    return Promise.all([
      get("series", { trial: trials.map((trial) => trial.id) }),
      overlay ? [] : get(`trials/${trials[0].id}/milestones`),
    ]);
  });

  async function refresh() {
    ticks = 0;
    [listing, milestones] = await load();
    render();
  }

  function render() {
    const series = listing.series.filter(({ group }) => isWanted(group));
    const words = choices.get("series").toLowerCase().split(/\s+/);
    const matches = ({ group, name }) => words.every((word) => `${group} ${name}`.toLowerCase().includes(word));
    const plans = arrange(series.filter(matches), trials, { overlay, lead });
    place(plans.slice(0, room));
    toolbar.hidden = !series.length;
    legend(key, overlay && series.length ? linesOfTrials(trials) : [], choices);
    const summary = JSON.stringify([series.length > 0, plans.length, room, leftOut, listing.running]);
    if (summary !== footer.dataset.summary) fill(footer, ending(series, plans)).dataset.summary = summary;
  }

  /** Charts that stay are never moved, so that they keep focus and hover. */
  function place(plans) {
    const keys = new Set(plans.map((plan) => plan.key));
    for (const [name, chart] of charts) {
      if (!keys.has(name) && charts.delete(name)) chart.remove();
    }
    plans.forEach((plan, index) => {
      if (!charts.has(plan.key)) charts.set(plan.key, new Chart(plan, choices));
      const chart = charts.get(plan.key);
      if (grid.children[index] !== chart.element) grid.insertBefore(chart.element, grid.children[index] ?? null);
      chart.update(plan, choices.get("marks") === "off" ? [] : milestones);
    });
  }

  function ending(series, plans) {
    if (!series.length) return nothingYet(isSystem, listing.running);
    if (!plans.length) return empty("No series matches", "Every word must be in the name or the group.");
    const onclick = () => {
      room += Math.max(pageSize, 24);
      render();
      footer.querySelector("button")?.focus({ preventScroll: true });
    };
    return h(
      ".row.muted",
      plans.length > room && [h("button", { onclick }, "Show more"), `${room} of ${format.count(plans.length, "chart")}`],
      leftOut > 0 && h("span.end", `The first ${MOST_TRIALS} trials are drawn, and ${format.count(leftOut)} more are not.`),
    );
  }

  // A trial that has stopped may yet be resumed, and a long list of names is costly to ask for.
  const isDue = () => ++ticks >= (listing.running ? 1 : TICKS_WHEN_IDLE) * Math.ceil(listing.series.length / NAMES_PER_TICK || 1);
  poll(async () => isDue() && refresh(), { signal });
  signal?.addEventListener("abort", () => place([]));
  toolbar.hidden = true;

  return {
    element: h(".stack", toolbar, key, grid, footer),
    async show(given) {
      const chosen = given.slice(0, MOST_TRIALS).map(({ id, label, colour, cohort }) => ({ id, label, colour, cohort }));
      leftOut = given.length - chosen.length;
      if (chosen.length && JSON.stringify(chosen) === JSON.stringify(trials)) return;
      trials = chosen;
      await refresh();
    },
  };
}

function nothingYet(isSystem, isRunning) {
  const when = isRunning ? " yet" : "";
  if (isSystem) return empty(`No system use recorded${when}`, "CPU, memory, disk and GPUs are sampled while a trial runs.");
  return empty(`No curves${when}`, "Reported metrics show here, and so does whatever is logged:", h("pre", 'run.log({"loss": 0.3})'));
}
