// The chosen trials' curves, one over another, or as the mean and spread of each group.
import { get, newestOnly } from "../../lib/api.js";
import { curves } from "../../lib/charts/curves.js";
import { Palette } from "../../lib/charts/palette.js";
import { fill, h, select } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import * as state from "../../lib/state.js";

export async function showCurves(panel, signal, selection) {
  const [chooser, palette] = [h("div"), new Palette()];
  const note = h("p.muted.grouping", "Each line is a group's mean, within a band of one standard deviation, over the trials that reach that far.");
  const view = curves({ signal, tools: [chooser] });
  const compare = newestOnly(() => get("comparisons/settings", { trial: selection.ids }));
  let groupings = new Map();

  function draw() {
    const cohortOf = groupings.get(state.get("group"));
    note.hidden = !cohortOf;
    if (!cohortOf) return view.show(selection.trials);
    const colours = palette.assign(selection.trials.map(cohortOf));
    return view.show(selection.trials.map((trial) => ({ id: trial.id, cohort: cohortOf(trial), colour: colours.get(cohortOf(trial)) })));
  }

  function choose(group) {
    state.set({ group });
    draw();
  }

  note.hidden = true;
  panel.append(view.element, note);
  await selection.watch(async () => {
    if (!selection.trials.length) return view.show([]);
    groupings = groupingsBy((await compare()).hparams.different);
    const options = [["", "Nothing"], ...[...groupings.keys()].map((key) => [key, key.replace(/^hparams\./, "")])];
    fill(chooser, select("Group by", options, state.get("group"), choose));
    return draw();
  }, signal);
}

/** Each way to group, as a function from a trial to the name of its group. */
function groupingsBy(differences) {
  const byValue = ({ name, values }) => {
    const whole = (id) => (id in values ? JSON.stringify(values[id]) : "not set");
    const short = (id) => (id in values ? format.value(values[id] ?? "null") : "not set");
    const kinds = (text) => new Set(Object.keys(values).map(text)).size;
    // Rounding must not put different values in one group.
    const text = kinds(short) === kinds(whole) ? short : whole;
    return [`hparams.${name}`, (trial) => `${name} = ${text(trial.id)}`];
  };
  return new Map([
    ["name", (trial) => trial.name],
    ["experiment", (trial) => `${trial.name} (experiment ${trial.experiment_id})`],
    ...differences.map(byValue),
  ]);
}
