// What the user has chosen about a set of charts, and the toolbar to choose it with.
import { h, select } from "../dom.js";
import * as state from "../state.js";

const WEIGHTS = [0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999];

/** The machine's charts have choices of their own, and no steps: theirs only count seconds. */
export class Choices {
  #prefix;
  #onChange;

  constructor(isSystem, onChange) {
    this.hasSteps = !isSystem;
    this.#prefix = isSystem ? "system-" : "";
    this.#onChange = onChange;
  }

  get = (name) => state.get(this.#prefix + name);

  getAll = (name) => state.getAll(this.#prefix + name);

  set(changes) {
    state.set(Object.fromEntries(Object.entries(changes).map(([name, value]) => [this.#prefix + name, value])));
    this.#onChange();
  }

  toggle(name, item) {
    const items = this.getAll(name);
    this.set({ [name]: items.includes(item) ? items.filter((other) => other !== item) : [...items, item] });
  }

  get axis() {
    return this.hasSteps && this.get("axis") !== "time" ? "step" : "time";
  }

  get isLog() {
    return Boolean(this.get("log"));
  }

  get smoothing() {
    const weight = Number(this.get("smooth"));
    return weight > 0 && weight < 1 ? weight : 0;
  }
}

export function controls(choices, { marks, tools }) {
  const search = h("input.grow", {
    type: "search",
    placeholder: "Search series",
    "aria-label": "Search series",
    value: choices.get("series"),
    oninput: () => choices.set({ series: search.value }),
  });
  const axes = [["step", "Step"], ["time", "Time"]];
  return h(
    ".row.chart-controls",
    search,
    tools,
    smoothing(choices),
    choices.hasSteps && select("Axis", axes, choices.axis, (axis) => choices.set({ axis: axis === "time" && axis, zoom: null })),
    checkbox("Log scale", choices.isLog, (log) => choices.set({ log })),
    marks && checkbox("Checkpoints and restarts", choices.get("marks") !== "off", (on) => choices.set({ marks: !on && "off" })),
  );
}

function checkbox(label, checked, onChange) {
  return h("label.inline", h("input", { type: "checkbox", checked, onchange: (event) => onChange(event.target.checked) }), label);
}

function smoothing(choices) {
  const shown = h("span.weight", { "aria-hidden": true });
  const slider = h("input", {
    type: "range",
    max: WEIGHTS.length - 1,
    value: WEIGHTS.findLastIndex((weight) => weight <= choices.smoothing),
    oninput: () => {
      choices.set({ smooth: WEIGHTS[slider.value] || null });
      describe();
    },
  });
  const describe = () => slider.setAttribute("aria-valuetext", (shown.textContent = choices.smoothing || "off"));
  describe();
  return h("label.inline", "Smoothing", slider, shown);
}
