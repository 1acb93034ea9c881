// Small parts that the pages of a trial and of an experiment share.
import { badge, h } from "./dom.js";
import * as format from "./format.js";

/** The name of a trial or an experiment, with how it stands. */
export const heading = ({ name, state, progress, labels }) =>
  h(
    ".row.grow",
    h("h1", name),
    badge(state),
    state !== "COMPLETED" && progress > 0 &&
      h("span.muted", h("progress", { value: progress, "aria-label": "Progress" }), ` ${Math.floor(progress * 100)}%`),
    labels.map((label) => h("span.tag", label)),
  );

export const crumbs = (...steps) =>
  h("nav.crumbs", { "aria-label": "Where this is" }, steps.map((step) => step && h("span", step)));

/** Pairs of a name and a value, side by side. Those with no value are left out. */
export const keyValues = (pairs) =>
  h("dl.key-values", pairs.filter(([, value]) => value != null).map(([name, value]) => h("div", h("dt", { title: name }, name), h("dd", value))));

export const timing = ({ created, ended }) => [
  ["Created", h("span", { title: format.moment(created) }, format.ago(created))],
  ["Duration", ended && format.duration(ended - created)],
];

/** A traceback's last line says the most, so it comes first. */
export function failure(text) {
  if (!text) return null;
  const lines = text.trimEnd().split("\n");
  const summary = lines[0].startsWith("Traceback") ? lines.findLast((line) => /^\S/.test(line)) : lines[0];
  return h(".notice.error.failure", h("strong", summary), lines.length > 1 && h("pre", { tabindex: 0 }, text));
}

export const download = (href, what, label = "Download") =>
  h("a.button.small", { href, download: true, "aria-label": `Download ${what}` }, label);

/**
 * A long list, drawn `count` items at a time by `draw(someItems)`. Returns a function that takes
 * the items, and a button for more.
 */
export function inPortions(count, draw) {
  let [items, shown] = [[], count];
  const more = h("button.more", { hidden: true, onclick: () => ((shown += count), show(items)) });
  function show(given) {
    items = given;
    more.hidden = items.length <= shown;
    more.textContent = `Show more (${format.count(Math.max(items.length - shown, 0))} left)`;
    return draw(items.slice(0, shown));
  }
  return [show, more];
}
