// Tabs that follow the arrow keys, and keep their choice in the URL.
import { Refusal, reloadsOnReturn } from "./api.js";
import { empty, fill, h } from "./dom.js";
import * as state from "./state.js";

/**
 * `views` maps a tab's label to `async (panel, signal)`, which fills the panel when the tab is
 * opened. The signal aborts when it is left.
 */
export function tabs(views) {
  const labels = Object.keys(views);
  const keyOf = (label) => label.toLowerCase().replaceAll(" ", "-");
  const holder = h("div");
  let leaving = null;

  async function open(index) {
    leaving?.abort();
    const { signal } = (leaving = new AbortController());
    buttons.forEach((button, other) => {
      button.setAttribute("aria-selected", other === index);
      button.tabIndex = other === index ? 0 : -1;
    });
    state.set({ tab: index ? keyOf(labels[index]) : null });
    const panel = h(".stack", { role: "tabpanel", "aria-label": labels[index], "aria-busy": true });
    fill(holder, panel);
    try {
      await views[labels[index]](panel, signal);
    } catch (error) {
      // Only a reload will do, as a browser never asks again for a module that failed to load.
      if (await reloadsOnReturn(signal)) return fill(panel, empty("Waiting for the server", "This appears when it answers again."));
      fill(panel, empty("This cannot be shown", error.message));
      if (!(error instanceof Refusal)) throw error;
    } finally {
      panel.removeAttribute("aria-busy");
    }
  }

  function onkeydown(event) {
    const at = buttons.indexOf(event.target);
    const next = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    const button = buttons.at(next % buttons.length);
    button.focus();
    button.click();
  }

  const buttons = labels.map((label, index) => h("button", { role: "tab", onclick: () => open(index) }, label));
  // Once the caller has put the tabs on the page, where a chart can measure itself.
  queueMicrotask(() => open(Math.max(labels.map(keyOf).indexOf(state.get("tab")), 0)));
  return h(".stack", h(".tabs", { role: "tablist", onkeydown }, buttons), holder);
}
