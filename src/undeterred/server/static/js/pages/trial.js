// One trial: how it stands, and a tab for each kind of thing that it recorded.
import { fill, h, setTitle } from "../lib/dom.js";
import { keepCurrent, redraw } from "../lib/live.js";
import { crumbs, failure, heading, keyValues, timing } from "../lib/parts.js";
import { killButton } from "../lib/steering.js";
import { tabs } from "../lib/tabs.js";
import { resumeWarnings } from "./trial/resumes.js";
import { loadTrial, results } from "./trial/summary.js";
import { trialViews } from "./trial/views.js";

export default async function (main, id) {
  const load = () => loadTrial(id);
  const trial = await load();
  const [header, title] = [h("header.subject"), h(".row")];
  const draw = () => {
    setTitle(`Trial ${id} · ${trial.name}`);
    const experiment = h("a", { href: `experiments/${trial.experiment_id}` }, `Experiment ${trial.experiment_id}`);
    redraw(
      header,
      crumbs(trial.project, experiment, `Trial ${id}`),
      redraw(title, heading(trial), h("a.button", { href: `compare?trial=${id}` }, "Compare"), killButton(trial, () => refresh())),
      keyValues([...results(trial), ...timing(trial)]),
      failure(trial.error),
      resumeWarnings(trial),
    );
  };
  draw();
  const refresh = keepCurrent(trial, load, draw);
  fill(main, header, tabs(trialViews(trial)));
}
