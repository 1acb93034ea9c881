// Say when trials were scored on different samples, or on some that were trained on.
import { get, newestOnly } from "./api.js";
import { h } from "./dom.js";
import { redraw } from "./live.js";

/** Returns `{element, show}`. Call `show(trialIds)` at first and whenever they change. */
export function splitWarnings() {
  const element = h(".stack.tight", { role: "alert", hidden: true });
  const ask = newestOnly(async (ids) => (ids.length ? get("comparisons/warnings", { trial: ids }) : []));
  const notice = ({ kind, text }) => h("p.notice", { class: kind === "trained_on_own" && "error" }, h("strong", "Warning: "), text);
  return {
    element,
    async show(trialIds) {
      const warnings = await ask(trialIds);
      redraw(element, warnings.map(notice)).hidden = !warnings.length;
    },
  };
}
