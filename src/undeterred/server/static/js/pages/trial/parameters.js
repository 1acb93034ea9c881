// A trial's hyperparameters, metadata and latest reports, with every digit.
import { card, facts, fill, h } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { redraw, watch } from "../../lib/live.js";

export default async function (panel, signal, trial) {
  const grid = h(".grid.ragged");
  const sections = () => [
    ["Hyperparameters", trial.hparams],
    ["Metadata", trial.metadata],
    ["Last validation", trial.latest_validation],
    ["Last training report", trial.latest_training],
    ["Trial", { seed: trial.seed, user: trial.user, workspace: trial.workspace, project: trial.project }],
  ];
  fill(panel, grid);
  await watch(trial, sections, (all) => redraw(grid, all.map(section)), { signal });
}

function section([title, values], index) {
  const exact = (value) => h("span.mono", typeof value === "string" && value ? value : JSON.stringify(value));
  const pairs = format.leaves(values ?? {}).map(([name, value]) => [name, exact(value)]);
  if (pairs.length) return card(title, facts(pairs));
  return index === 0 && card(title, h("p.muted", "It has none."));
}
