// A button with a panel under it, which Escape or a click elsewhere closes.
import { h } from "./dom.js";

export function menu(label, panel, onOpen) {
  const button = h("button", { type: "button" }, label);
  panel.classList.add("menu");
  panel.popover = "auto";
  button.popoverTargetElement = panel;
  panel.addEventListener("beforetoggle", ({ newState }) => {
    if (newState !== "open") return;
    const { bottom, right } = button.getBoundingClientRect();
    panel.style.setProperty("--top", `${bottom + scrollY + 6}px`);
    panel.style.setProperty("--right", `${right}px`);
    onOpen?.();
  });
  return [button, panel];
}
