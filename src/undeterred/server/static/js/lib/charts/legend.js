// A legend whose entries hide and show their lines.
import { fill, h } from "../dom.js";

export const swatch = (colour) => h("span.swatch", { style: `background: ${colour}` });

/** Fills `holder`, unless it would come out the same, so that a live update keeps the focus. */
export function legend(holder, lines, choices) {
  const summary = JSON.stringify(lines.map(({ key, label, colour, ids }) => [key, label, colour, ids]));
  if (holder.dataset.summary !== summary) {
    holder.dataset.summary = summary;
    fill(holder, lines.map((line) => entry(line, choices)));
  }
  holder.classList.add("legend");
  holder.hidden = !lines.length;
  const hidden = choices.getAll("hide");
  lines.forEach((line, index) => holder.children[index].setAttribute("aria-checked", !hidden.includes(line.key)));
}

function entry({ key, label, colour, ids = [] }, choices) {
  const size = ids.length > 1 && h("span.muted", `${ids.length} trials`);
  return h("button", { role: "switch", title: label, onclick: () => choices.toggle("hide", key) }, swatch(colour), h("span.label", label), size);
}
