// The chosen trials' data splits, and whether any trained on what another held out.
import { get, newestOnly } from "../../lib/api.js";
import { empty, fill, h } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { plainTable } from "../../lib/table.js";
import { trialLink } from "./picker.js";

const MOST_NAMED = 3;

export function showSplits(panel, signal, selection) {
  const compare = newestOnly(() => get("comparisons/splits", { trial: selection.ids }));
  return selection.watch(async () => {
    if (!selection.trials.length) return;
    const trials = new Map(selection.trials.map((trial) => [trial.id, trial]));
    const splits = await compare();
    if (!splits.length) {
      fill(panel, empty("No splits recorded", "A PyTorch trial records its own, and a script can:", h("pre", 'run.log_split("train", ids)')));
      return;
    }
    const without = [...trials.values()].filter((trial) => !splits.some((split) => split.trial_id === trial.id));
    fill(
      panel,
      [...Map.groupBy(splits, (split) => split.name)].map(([name, some]) => section(name, some, trials)),
      without.length > 0 && h("p.muted", `No splits were recorded for ${without.map((trial) => trial.label).join(", ")}.`),
    );
  }, signal);
}

/** Pairs of a trial's id and how many of the split's samples it trained on, the most first. */
const trainers = (split) => Object.entries(split.trained_on_by).sort(([, a], [, b]) => b - a);

function section(name, splits, trials) {
  const [first] = splits;
  const isLeaky = splits.some((split) => trainers(split).length);
  const shared = (split) => {
    if (split === first) return h("span.muted", "—");
    if (split.shared === null) return h("span.muted", "Another dataset");
    if (split.shared === split.size && split.size === first.size) return "The same";
    return `${format.count(split.shared)} (${Math.floor((100 * split.shared) / (split.size || 1))}%)`;
  };
  const trainedOn = (split) => {
    const all = trainers(split).map(([id, count]) => `${format.count(count)} by #${id}`);
    const more = all.length > MOST_NAMED ? `, and by ${all.length - MOST_NAMED} more` : "";
    return h("td", { class: all.length > 0 && "changed", title: all.join(", ") }, all.slice(0, MOST_NAMED).join(", ") + more || "None");
  };
  const row = (split) =>
    h(
      "tr",
      h("th", { scope: "row" }, trialLink(trials.get(split.trial_id))),
      h("td", split.dataset ?? h("span.muted", "Not named")),
      h("td.number", format.count(split.size)),
      h("td.number", shared(split)),
      isLeaky && trainedOn(split),
    );
  const headings = [h("th", "Trial"), h("th", "Dataset"), h("th.number", "Samples"), h("th.number", `Shared with #${first.trial_id}`), isLeaky && h("th", "Trained on")];
  return h("section.stack.differences", h("h2", name), plainTable(name, headings, splits.map(row)));
}
