// A modal form, which stays open and says why if the server refuses it.
import { Refusal } from "./api.js";
import { fill, h } from "./dom.js";

/** `submit(values)` gets the named fields. `explain(message)` may dress a refusal up. */
export function dialog({ title, body, action, submit, dismiss = "Cancel", danger, wide, explain = (text) => text }) {
  const problem = h(".notice.error", { role: "alert", hidden: true });
  const confirm = h(danger ? "button.danger" : "button.primary", action);
  const leave = h("button", { type: "button", autofocus: danger, onclick: () => element.close() }, dismiss);

  async function onsubmit(event) {
    event.preventDefault();
    if (confirm.ariaDisabled) return;
    confirm.ariaDisabled = "true"; // Unlike `disabled`, this keeps the focus.
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
      element.close();
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      fill(problem, explain(error.message)).hidden = false;
    } finally {
      confirm.ariaDisabled = null;
    }
  }

  const form = h("form.stack", { onsubmit }, h("h2", title), body, problem, h(".row.actions", leave, confirm));
  const element = h(wide ? "dialog" : "dialog.narrow", { "aria-label": title, onclose: () => element.remove() }, form);
  document.body.append(element);
  element.showModal();
}

export const field = (label, name, attributes = {}) =>
  h("label.stack.tight", label, h("input", { name, autocomplete: "off", ...attributes }));
