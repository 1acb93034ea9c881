// One experiment: a search's curves, ranking and hyperparameters, or else its only trial.
import { get } from "../lib/api.js";
import { empty, fill, h, setTitle } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { keepCurrent, redraw } from "../lib/live.js";
import { crumbs, failure, heading, keyValues, timing } from "../lib/parts.js";
import { steeringButtons } from "../lib/steering.js";
import { tabs } from "../lib/tabs.js";
import { resumeWarnings } from "./trial/resumes.js";
import { loadTrial, results } from "./trial/summary.js";
import { trialViews } from "./trial/views.js";

export default async function (main, id) {
  const load = () => get(`experiments/${id}`);
  const experiment = await load();
  const [header, body] = [h("header.subject"), h("div")];
  const view = (name) => async (panel, signal) => (await import(`./experiment/${name}.js`)).default(panel, signal, experiment);
  const sources = { Config: view("config"), ...(experiment.has_code && { Code: view("code") }) };
  const title = h(".row");
  let [onlyTrial, hasBegun, steering] = [null, null, null];

  async function draw() {
    const isFirstSight = hasBegun !== experiment.trial_count > 0;
    hasBegun = experiment.trial_count > 0;
    if (onlyTrial || (isFirstSight && isSingle(experiment))) {
      onlyTrial = Object.assign(onlyTrial ?? {}, await loadTrial(onlyTrial?.id ?? experiment.best_trial.id));
    }
    if (steering?.dataset.state !== experiment.state) {
      steering = steeringButtons(experiment, () => refresh());
      steering.dataset.state = experiment.state;
    }
    setTitle(experiment.name);
    redraw(
      header,
      crumbs(experiment.project, `Experiment ${id}`, onlyTrial && linkTo(onlyTrial)),
      redraw(title, heading(experiment), steering),
      [experiment.description, experiment.notes].map((text) => text && h("p.muted.prose", text)),
      keyValues([...(onlyTrial ? results(onlyTrial) : searchResults(experiment)), ...timing(experiment)]),
      failure(onlyTrial?.error ?? experiment.error),
      onlyTrial && resumeWarnings(onlyTrial),
    );
    if (isFirstSight) fill(body, tabs({ ...resultViews(), ...sources }));
  }

  function resultViews() {
    if (onlyTrial) return trialViews(onlyTrial);
    if (!hasBegun) return { Trials: async (panel) => fill(panel, empty("No trial has started")) };
    return { Trials: view("trials"), Hyperparameters: view("hyperparameters") };
  }

  const refresh = keepCurrent(experiment, load, draw);
  fill(main, header, body);
  await draw();
}

/** A search that has only begun has one trial too. */
const isSingle = ({ trial_count, managed, ended, config }) => trial_count === 1 && (!managed || ended !== null || config.searcher.name === "single");

const linkTo = (trial) => h("a", { href: `trials/${trial.id}` }, `Trial ${trial.id}`);

function searchResults({ metric, best_trial: best, trial_count, config }) {
  const isRanked = best?.best_validation != null;
  return [
    [`Best ${metric}`, isRanked ? format.value(best.best_validation) : null],
    ["Best trial", isRanked ? linkTo(best) : null],
    ["Trials", format.count(trial_count)],
    ["Searcher", config.searcher?.name],
  ];
}
