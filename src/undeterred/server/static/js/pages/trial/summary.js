// What a header says of a trial.
import { get } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { tally } from "./resumes.js";

/** The trial, and as `latest` the last values of the few series that a list of trials would show. */
export async function loadTrial(id) {
  const trial = await get(`trials/${id}`);
  const { trials: [listed], columns } = await get("trials", { experiment_id: trial.experiment_id, filter: `id == ${id}` });
  const series = columns.filter((name) => !name.startsWith("hparams."));
  return { ...trial, latest: series.map((name) => [name, listed?.values[name]]) };
}

export function results(trial) {
  const values = [
    [`Best ${trial.metric}`, trial.best_validation],
    ...trial.latest.map(([name, value]) => [`Last ${name.replace(".", " ").replace(/^(val|train)\w+ (?=\1)/, "")}`, value]),
  ];
  return [
    ...values.map(([name, value]) => [name, value == null ? null : format.value(value)]),
    ["Steps", format.count(trial.steps_completed)],
    ["Restarts", trial.restarts || null],
    ["Resumes", tally(trial.resumes) || null],
    ["Status", trial.status],
  ];
}
