// Choose the hyperparameters and series that a list shows.
import { Refusal, get, newestOnly } from "../api.js";
import { afterTyping, fill, h } from "../dom.js";
import { count } from "../format.js";
import { menu } from "../menu.js";

/** `current()` gives the columns that show. `onChange` gets others, or null for the default. */
export function columnChooser(experimentId, current, onChange) {
  const list = h(".choices");
  const find = newestOnly((search) => get("columns", { experiment_id: experimentId, search }));
  let chosen = [];
  const oninput = afterTyping(search);

  function toggle(name) {
    chosen = chosen.includes(name) ? chosen.filter((other) => other !== name) : [...chosen, name];
    onChange(chosen);
    return chosen.includes(name);
  }

  function choice({ name, kind, trial_count: trials }) {
    const statistic = (which) => {
      const field = `${which}(${name})`;
      const onclick = ({ target }) => (target.ariaPressed = toggle(field));
      return h("button.quiet", { "aria-label": field, "aria-pressed": chosen.includes(field), onclick }, which);
    };
    const box = h("input", { type: "checkbox", checked: chosen.includes(name), onchange: () => toggle(name) });
    const label = h("label", { title: trials && `${name}, in ${count(trials, "trial")}` }, box, h("span", name));
    return h(".choice", label, kind === "series" && ["min", "max"].map(statistic));
  }

  async function search() {
    try {
      const { total, columns } = await find(input.value);
      const known = new Set(columns.flatMap(({ name }) => [name, `min(${name})`, `max(${name})`]));
      const groups = {
        Metrics: columns.filter(({ kind, name }) => kind === "series" && !name.startsWith("system.")),
        Hyperparameters: columns.filter(({ kind }) => kind === "hparam"),
        "Also shown": input.value ? [] : chosen.filter((name) => !known.has(name)).map((name) => ({ name })),
        System: columns.filter(({ name }) => name.startsWith("system.")),
      };
      fill(
        list,
        Object.entries(groups).map(([title, some]) => some.length > 0 && [h("h3.muted", title), some.map(choice)]),
        total > columns.length && h("p.muted", `Search to find the other ${count(total - columns.length)}.`),
        total === 0 && h("p.muted", "No hyperparameter or metric has such a name."),
      );
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      fill(list, h("p.notice.error", error.message));
    }
  }

  function reset() {
    panel.hidePopover();
    onChange(null);
  }

  const input = h("input.grow", { placeholder: "Find a column", "aria-label": "Find a column", autofocus: true, oninput });
  const panel = h("div", h(".row", input, h("button.quiet", { onclick: reset }, "Reset")), list);
  return menu("Columns", panel, () => {
    chosen = current();
    search();
  });
}
