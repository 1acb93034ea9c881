// The list of trials: all of them, or one experiment's.
import { empty, h } from "./dom.js";
import { count } from "./format.js";
import { CREATED, DURATION, ID, PROJECT, STATE, named } from "./listing/columns.js";
import { firstRun } from "./listing/first-run.js";
import { listing } from "./listing/listing.js";
import { valueCell } from "./table.js";

const NAME = { label: "Name", sort: "name", cell: (trial) => named(`trials/${trial.id}`, trial) };
const TRIAL = { label: "Trial", sort: "id", cell: ({ id }) => h("a.name", { href: `trials/${id}` }, `Trial ${id}`) };
const STEPS = { label: "Steps", sort: "steps_completed", number: true, cell: (trial) => count(trial.steps_completed) };
const EXPERIMENT = {
  label: "Experiment",
  sort: "experiment_id",
  number: true,
  cell: ({ experiment_id: id }) => h("a", { href: `experiments/${id}`, "aria-label": `Experiment ${id}` }, id),
};

/**
 * `sortBy`, such as "-best_validation", and the list `columns` hold until the user chooses others.
 * `metric` adds a column of its best value. The element fills itself, and its `ready` settles then.
 */
export function trialTable({ experimentId, metric, sortBy, columns, signal } = {}) {
  const own = (values, offset) => [rank(offset), TRIAL, STATE, ...(metric ? [best(metric)] : []), ...values, STEPS, DURATION];
  const all = (values) => [ID, NAME, STATE, ...values, STEPS, EXPERIMENT, PROJECT, CREATED];
  return listing({
    noun: "trial",
    layout: experimentId ? own : all,
    trialOf: (trial) => trial.id,
    nothing: experimentId ? empty("No trials yet", "They appear here as the search starts them.") : firstRun(),
    defaults: { sort: [sortBy ?? []].flat().join(), columns: columns?.length ? columns.join() : null },
    experimentId,
    signal,
  });
}

const best = (metric) => ({ label: metric, above: "best", sort: "best_validation", number: true, class: "value", cell: (trial) => valueCell(trial.best_validation) });
const rank = (offset) => ({ label: "#", number: true, class: "snug", cell: (_, at) => h("span.muted", offset + at + 1) });
