// Find trials to add, and show those that are chosen.
import { get, newestOnly, Refusal } from "../../lib/api.js";
import { MOST_TRIALS } from "../../lib/charts/curves.js";
import { swatch } from "../../lib/charts/legend.js";
import { afterTyping, badge, fill, h } from "../../lib/dom.js";
import * as format from "../../lib/format.js";

const MOST_LISTED = 8;
const HPARAM = "hparams.";

/** Numbers are ids, anything with an operator is a filter, and the rest is part of a name. */
function filterFor(text) {
  if (!text) return "";
  if (/^#?\d+([\s,]+#?\d+)*$/.test(text)) return `id in (${text.match(/\d+/g)})`;
  if (/[\w)"]\s*(==?|!=|[<>]=?)\s*["'\d.-]|=\s*(true|false)|\s(contains\s+["']|in\s*\(|is\s+(not\s+)?null)/i.test(text)) return text;
  return `name contains "${text.replace(/["\\]/g, "\\$&")}"`;
}

export function picker(selection) {
  const find = newestOnly(() => get("trials", { filter: filterFor(input.value.trim()), limit: MOST_TRIALS }));
  const results = h(".picker-results", { hidden: true, onmousedown: (event) => event.preventDefault() });
  const searchSoon = afterTyping(search);
  const input = h("input", {
    type: "search",
    placeholder: "Add trials by id, name, or a filter such as hparams.lr < 0.01",
    "aria-label": "Add trials",
    oninput: searchSoon,
    onclick: searchSoon,
  });

  /** Returns the trials that it lists. */
  async function search() {
    searchSoon.cancel();
    const page = await find().catch((error) => {
      if (!(error instanceof Refusal)) throw error;
      return { total: 0, trials: [], warnings: [error.message] };
    });
    const fresh = page.trials.filter((trial) => !selection.ids.includes(trial.id)).toReversed();
    const all = page.total > page.trials.length ? `the newest ${fresh.length}` : `all ${fresh.length}`;
    const none = page.total ? "Every match is already here." : "No trial matches.";
    fill(
      results,
      fresh.length > 1 && input.value.trim() && h("button.all", { onclick: () => add(fresh) }, `Add ${all}`),
      fresh.slice(-MOST_LISTED).toReversed().map(result),
      (page.warnings.length || fresh.length ? page.warnings : [none]).map((text) => h("p.muted", { role: "status" }, text)),
    );
    results.hidden = !element.contains(document.activeElement);
    return fresh;
  }

  function result(trial) {
    const values = Object.entries(trial.values).flatMap(([name, value]) => (name.startsWith(HPARAM) ? `${name.slice(HPARAM.length)} ${format.value(value)}` : []));
    const parts = [h("span.muted", `#${trial.id}`), h("span.label", trial.name), h("span.label.muted.wide-only", values.join(" · ")), badge(trial.state)];
    return h("button", { onclick: () => add([trial]) }, parts);
  }

  function add(trials) {
    input.value = "";
    input.focus();
    results.hidden = true;
    selection.add(trials);
  }

  async function onkeydown(event) {
    const stops = [input, ...(results.hidden ? [] : results.querySelectorAll("button"))];
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) {
      event.preventDefault();
      if (results.hidden) await search();
      else stops.at((stops.indexOf(event.target) + move) % stops.length).focus();
    } else if (event.key === "Escape") {
      input.focus();
      results.hidden = true;
    } else if (event.key === "Enter" && event.target === input && input.value.trim()) {
      const found = await search();
      if (found.length) add(found);
    }
  }

  const onfocusout = (event) => (results.hidden ||= !element.contains(event.relatedTarget));
  const element = h(".picker.end", { onkeydown, onfocusout }, input, results);
  return element;
}

export function chips(selection) {
  const remove = (ids) => {
    const place = selection.ids.indexOf(ids[0]);
    selection.remove(ids);
    (document.querySelectorAll(".chip button")[place] ?? document.querySelector(".picker input")).focus();
  };
  const chip = (trial) =>
    h(
      "span.chip",
      swatch(trial.colour),
      h("a.label", { href: `trials/${trial.id}`, title: trial.label }, trial.label),
      h("button.quiet", { "aria-label": `Remove trial ${trial.id}`, onclick: () => remove([trial.id]) }, "×"),
    );
  const clear = selection.trials.length > 1 && h("button.quiet", { onclick: () => remove(selection.ids) }, "Remove all");
  return [
    selection.unknown.length > 0 && h("p.notice", `There is no trial ${selection.unknown.join(", ")}.`),
    h(".chips", selection.trials.map(chip), clear),
  ];
}

/** A trial as the heading of a row or a column. */
export const trialLink = (trial) => h("a.trial-link", { href: `trials/${trial.id}` }, swatch(trial.colour), trial.label);
