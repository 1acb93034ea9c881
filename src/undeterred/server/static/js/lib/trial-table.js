// The list of trials: all of them, or one experiment's.
import { empty, h } from "./dom.js";
import { count } from "./format.js";
import { CREATED, DURATION, ID, PROJECT, STATE, named } from "./listing/columns.js";
import { firstRun } from "./listing/first-run.js";
import { listing } from "./listing/listing.js";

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
 * `sortBy`, such as "-max(validation.accuracy)", and the list `columns` hold until the user chooses
 * others. The element fills itself, and its `ready` settles when it has.
 */
export function trialTable({ experimentId, sortBy, columns, signal } = {}) {
  const own = (values, offset) => [rank(offset), TRIAL, STATE, ...values, STEPS, DURATION];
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

const rank = (offset) => ({ label: "#", number: true, class: "snug", cell: (_, at) => h("span.muted", offset + at + 1) });
