// A search at a glance: its trials' curves, and their ranking.
import { get } from "../../lib/api.js";
import { MOST_TRIALS, curves } from "../../lib/charts/curves.js";
import { Palette } from "../../lib/charts/palette.js";
import { fill, h, select, toast } from "../../lib/dom.js";
import { redraw, watch } from "../../lib/live.js";
import { splitWarnings } from "../../lib/split-warnings.js";
import * as state from "../../lib/state.js";
import { trialTable } from "../../lib/trial-table.js";

const BEST_FEW = [5, 20];
const MOST_HPARAMS = 6;
const LEADERS_CHECKED = 20; // As on the command line.

export default async function (panel, signal, experiment) {
  const { id, metric } = experiment;
  const [chooser, palette] = [h("span"), new Palette()];
  const view = curves({ signal, lead: metric, pageSize: metric ? 1 : 3, tools: [chooser] });
  const warnings = splitWarnings();
  let [ranked, checked] = [[], ""];

  /** Splits can be long, so they are compared once for each set of leaders, and nothing waits for it. */
  function checkLeaders() {
    const scored = ranked.slice(0, LEADERS_CHECKED).filter((trial) => trial.best_validation !== null);
    const ids = scored.map((trial) => trial.id).sort((a, b) => a - b);
    if (String(ids) === checked) return;
    checked = String(ids);
    warnings.show(ids).catch((error) => toast(error.message));
  }

  function draw() {
    const ranges = rangesOf(ranked.length);
    const chosen = ranges.find(({ key }) => key === state.get("ranks")) ?? ranges[0];
    const onChange = (key) => (state.set({ ranks: key === ranges[0].key ? null : key }), draw());
    if (document.activeElement.parentNode?.parentNode !== chooser) {
      redraw(chooser, ranges.length > 1 && select("Trials", ranges.map(({ key, label }) => [key, label]), chosen.key, onChange));
    }
    const ids = ranked.slice(chosen.start, chosen.end).map((trial) => trial.id);
    const colours = palette.assign(ids);
    // By id, so that the legend stays still while trials overtake each other.
    return view.show(ids.sort((a, b) => a - b).map((id) => ({ id, colour: colours.get(id) })));
  }

  fill(panel, warnings.element, view.element, h("h2", "Ranking"));
  const load = () => get(`experiments/${id}/ranking`, { limit: 10000 });
  await watch(experiment, load, ({ trials }) => ((ranked = trials), checkLeaders(), draw()), { signal });
  const table = trialTable({ experimentId: id, signal, ...byBest(experiment, ranked) });
  panel.append(table);
  await table.ready;
}

/** The table's own choice of columns would show the metric's last value, and not the best. */
function byBest({ metric, smaller_is_better, config }, trials) {
  if (!metric) return {};
  const spelt = (name) => (/^[\w./]+$/.test(name) ? name : `"${name.replace(/["\\]/g, "\\$&")}"`);
  const names = [...new Set(trials.flatMap((trial) => Object.keys(trial.hparams)))];
  const varies = (name) => new Set(trials.map((trial) => JSON.stringify(trial.hparams[name]))).size > 1;
  const isSearched = (name) => (name.split(".").reduce((section, key) => section?.[key], config.hyperparameters)?.type ?? "const") !== "const";
  const hparams = names.filter((name) => isSearched(name) || varies(name)).slice(0, MOST_HPARAMS);
  return { metric, sortBy: `${smaller_is_better ? "" : "-"}best_validation`, columns: hparams.map((name) => `hparams.${spelt(name)}`) };
}

/** One chart holds only so many curves, so a larger search is seen a range of ranks at a time. */
function rangesOf(count) {
  const range = (start, end, label) => ({ key: `${start + 1}-${end}`, start, end, label });
  const ranges = [range(0, MOST_TRIALS, count > MOST_TRIALS ? `best ${MOST_TRIALS}` : "all")];
  ranges.push(...BEST_FEW.filter((few) => few < count).map((few) => range(0, few, `best ${few}`)));
  for (let start = MOST_TRIALS; start < count; start += MOST_TRIALS) {
    ranges.push(range(start, start + MOST_TRIALS, `ranks ${start + 1} to ${Math.min(start + MOST_TRIALS, count)}`));
  }
  return ranges;
}
