// Tables of the hyperparameters, config and packages in which the chosen trials differ.
import { get, newestOnly } from "../../lib/api.js";
import { facts, fill, h } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { plainTable } from "../../lib/table.js";
import { trialLink } from "./picker.js";

export const showConfig = showing({ hparams: "Hyperparameters", config: "Config" });

export const showPackages = showing({ packages: "Packages" });

function showing(headings) {
  return (panel, signal, selection) => {
    const compare = newestOnly(() => get("comparisons/settings", { trial: selection.ids }));
    return selection.watch(async () => {
      if (!selection.trials.length) return;
      const found = await compare();
      fill(panel, Object.entries(headings).map(([part, heading]) => section(heading, found[part], selection.trials)));
    }, signal);
  };
}

function section(heading, { trial_ids: ids, different, same }, chosen) {
  const [trials, without] = [true, false].map((has) => chosen.filter((trial) => ids.includes(trial.id) === has));
  const alike = Object.entries(same).map(([name, value]) => [name, whole(value)]);
  const verdict = different.length ? format.count(different.length, "difference") : "No differences";
  return h(
    "section.stack.differences",
    h(".row", h("h2", heading), trials.length > 1 && h("span.muted", verdict)),
    without.length > 0 && h("p.notice", `None were recorded for ${without.map((trial) => trial.label).join(", ")}.`),
    different.length > 0 && table(heading, different, trials),
    alike.length > 0 && h("details", { open: trials.length === 1 }, h("summary.muted", `${format.count(alike.length)} the same in all`), h(".card", facts(alike))),
  );
}

/** Values that are not the first trial's stand out. Names that some merely lack come last. */
function table(heading, different, trials) {
  const row = ({ name, values }) => {
    const exact = trials.map((trial) => JSON.stringify(values[trial.id]));
    const short = trials.map((trial) => (trial.id in values ? format.value(values[trial.id] ?? "null") : "—"));
    const shown = new Set(short).size === new Set(exact).size ? short : exact.map((text) => text ?? "—");
    const cells = shown.map((text, index) => h("td", { class: exact[index] !== exact[0] && "changed", title: exact[index] ?? "Not set" }, text));
    return h("tr", h("th", { scope: "row", title: name }, name), cells);
  };
  const isDisputed = ({ values }) => new Set(Object.values(values).map((value) => JSON.stringify(value))).size > 1;
  const rows = different.toSorted((a, b) => isDisputed(b) - isDisputed(a)).map(row);
  return plainTable(heading, [h("th", h("span.unseen", "Name")), trials.map((trial) => h("th", { scope: "col" }, trialLink(trial)))], rows);
}

const whole = (value) => (typeof value === "string" && value ? value : JSON.stringify(value));
