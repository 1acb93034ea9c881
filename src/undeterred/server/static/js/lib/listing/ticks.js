// Tick rows, on any page of a list, to compare their trials.
import { h } from "../dom.js";
import * as state from "../state.js";

export function ticks(trialOf) {
  const chosen = new Set(state.getAll("tick"));
  const link = h("a.button.primary");
  const clear = h("button.quiet", { onclick: () => change([...chosen], false) }, "Clear");
  const element = h(".row.ticked", clear, link);
  let frame = null;
  let anchor = null;

  const boxes = () => [...frame.querySelectorAll("tbody .tick input")];

  function change(ids, isOn) {
    for (const id of ids) chosen[isOn ? "add" : "delete"](id);
    state.set({ tick: [...chosen] });
    mark(frame);
  }

  function onclick({ target, shiftKey }) {
    const ids = boxes().map((box) => box.value);
    const ends = [target.value, shiftKey && ids.includes(anchor) ? anchor : target.value].map((id) => ids.indexOf(id));
    anchor = target.value;
    change(ids.slice(Math.min(...ends), Math.max(...ends) + 1), target.checked);
  }

  /** Call it whenever the table has been shown. */
  function mark(table) {
    frame = table;
    for (const box of boxes()) box.checked = chosen.has(box.value);
    const count = boxes().filter((box) => box.checked).length;
    const isWhole = count > 0 && count === boxes().length;
    Object.assign(frame.querySelector("thead .tick input"), { checked: isWhole, indeterminate: count > 0 && !isWhole });
    link.href = `compare?${new URLSearchParams([...chosen].map((id) => ["trial", id]))}`;
    link.textContent = `Compare ${chosen.size}`;
    element.hidden = !chosen.size;
  }

  function column() {
    const onchange = ({ target }) => change(boxes().map((box) => box.value), target.checked);
    const box = (row) => h("input", { type: "checkbox", value: trialOf(row), "aria-label": `Tick ${row.id}`, onclick });
    return {
      label: h("input", { type: "checkbox", "aria-label": "Tick all on this page", onchange }),
      class: "tick",
      cell: (row) => trialOf(row) != null && box(row),
    };
  }

  element.hidden = true;
  return { element, column, mark };
}
