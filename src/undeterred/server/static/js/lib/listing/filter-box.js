// The box for the filter language, with its mistakes shown under it and its help at hand.
import { fill, h } from "../dom.js";
import * as state from "../state.js";
import { menu } from "../menu.js";

const EXAMPLES = [
  ["validation.loss < 0.3", "The value logged last"],
  ["max(validation.accuracy) >= 0.9", "The greatest value, or with min the least"],
  ["hparams.lr < 0.01 and hparams.depth in (2, 4)", "Hyperparameters"],
  ['name contains "resnet" or labels contains "best"', "Text goes in quotes"],
  ['created > "2025-03-01" and not state == "error"', "Times, and opposites"],
  ["training.loss is null", "Missing, or NaN"],
];
const FIELDS = "id, experiment_id, name, project, workspace, labels, state, user, task_type, created, ended, steps_completed";

/** One word, which the language would refuse, looks for a name. */
export function chosenFilter() {
  const text = state.get("filter");
  return /^[^\s"'\\()=!<>]+$/.test(text.trim()) ? `name contains "${text.trim()}"` : text;
}

export function filterBox(onChange, note) {
  const apply = () => onChange({ filter: input.value });
  const input = h("input.mono", {
    type: "search",
    value: state.get("filter"),
    placeholder: "A name, or validation.loss < 0.3 and hparams.lr > 1e-3",
    "aria-label": "Filter",
    spellcheck: "false",
    onkeydown: (event) => event.key === "Enter" && apply(),
    oninput: () => input.value || apply(),
  });

  function example([text, meaning]) {
    const onclick = () => {
      help.hidePopover();
      input.value = text;
      input.focus();
    };
    return h("button.choice", { onclick }, h("span.mono", text), h("span.muted", meaning));
  }

  const help = h(
    ".help",
    h("p", "Type a word of a name, or a condition, and press Enter. ", h("kbd", "/"), " goes to the box."),
    h("div", EXAMPLES.map(example)),
    h("p.muted", `Other fields: ${FIELDS}. Quote a name with spaces: training."top 5".`),
    note && h("p.muted", note),
  );
  const problem = h(".notice.error", { role: "alert", hidden: true });

  /** Null clears it. */
  function complain(message) {
    const at = message?.match(/^In the filter, at character (\d+)/)?.[1];
    const text = [...chosenFilter()];
    const place = at && h("div.mono", text.slice(0, at - 1).join(""), h("mark", text.slice(at - 1).join("") || " "));
    fill(problem, message, place).hidden = !message;
    input.ariaInvalid = at ? "true" : null;
  }

  return { input, controls: h(".filter.grow", input, menu("Help", help)), problem, complain };
}
