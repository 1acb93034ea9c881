// Trials side by side, from any experiments.
import { empty, fill, h, setTitle } from "../lib/dom.js";
import { splitWarnings } from "../lib/split-warnings.js";
import { tabs } from "../lib/tabs.js";
import { showCode } from "./compare/code.js";
import { showCurves } from "./compare/curves.js";
import { chips, picker } from "./compare/picker.js";
import { Selection } from "./compare/selection.js";
import { showConfig, showPackages } from "./compare/settings.js";
import { showSplits } from "./compare/splits.js";

const VIEWS = { Curves: showCurves, Config: showConfig, Code: showCode, Packages: showPackages, Splits: showSplits };

export default async function (main) {
  setTitle("Compare");
  const selection = new Selection();
  const [chosen, warnings, body] = [h(".stack.tight"), splitWarnings(), h("div")];
  const views = Object.entries(VIEWS).map(([label, show]) => [label, (panel, signal) => show(panel, signal, selection)]);
  const nothing = empty("Choose trials to compare", "Add them above, or tick them in a table.", h("a", { href: "trials" }, "See all trials"));
  let shown = null;

  // The warnings are above every view, since it is the curves that mislead.
  fill(main, h(".row", h("h1", "Compare"), picker(selection)), chosen, warnings.element, body);
  await selection.load();
  await selection.watch(() => {
    fill(chosen, chips(selection));
    if (selection.trials.length) shown ??= body.appendChild(tabs(Object.fromEntries(views)));
    if (shown) shown.hidden = !selection.trials.length;
    nothing.hidden = selection.trials.length > 0;
  });
  main.append(nothing);
  await selection.watch(() => warnings.show(selection.ids));
}
