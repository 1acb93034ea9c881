// What an empty store shows.
import { empty, h } from "../dom.js";

const SCRIPT = `import undeterred

with undeterred.init(project="demo", hparams={"lr": 0.1}) as run:
    for step in range(100):
        run.log({"loss": 1 / (step + 1)}, step=step)`;

export const firstRun = () =>
  empty(
    "Nothing here yet",
    "Track any script, and it appears here as it runs:",
    h("pre", SCRIPT),
    h("p", "Or have a trial or a search run for you:"),
    h("pre", "undeterred run config.yaml"),
  );
