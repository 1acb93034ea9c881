import { fill, h, setTitle } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { CREATED, DURATION, ID, PROJECT, STATE, named } from "../lib/listing/columns.js";
import { firstRun } from "../lib/listing/first-run.js";
import { listing } from "../lib/listing/listing.js";

const LEADING = "The metrics and hyperparameters of a search are those of its best trial.";
const TRIALS = { label: "Trials", number: true, cell: (experiment) => count(experiment.trial_count) };
const NAME = {
  label: "Name",
  sort: "name",
  cell: (experiment) => [named(pageOf(experiment), experiment), experiment.archived && h("span.muted", " archived")],
};

/** All that there is to see of a tracked script is on its trial's page. */
function pageOf({ id, managed, trial_count: trials, trial_id: trial }) {
  return !managed && trials === 1 ? `trials/${trial}` : `experiments/${id}`;
}

export default async function (main) {
  setTitle("Experiments");
  const list = listing({
    noun: "experiment",
    layout: (values) => [ID, NAME, STATE, TRIALS, ...values, PROJECT, CREATED, DURATION],
    trialOf: (experiment) => experiment.trial_id,
    nothing: firstRun(),
    note: LEADING,
  });
  fill(main, h(".row.title", h("h1", "Experiments"), h("p.muted.wide-only", LEADING)), list);
  await list.ready;
}
