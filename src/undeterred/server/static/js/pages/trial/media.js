// A trial's images, histograms, tables, confusion matrices and figures: a card for each title.
import { get } from "../../lib/api.js";
import { empty, fill, h } from "../../lib/dom.js";
import { watch } from "../../lib/live.js";
import { inPortions } from "../../lib/parts.js";
import * as state from "../../lib/state.js";
import { viewer } from "./media-viewers.js";

export default async function (panel, signal, trial) {
  const cards = new Map();
  let titles = [];
  const grid = h(".grid.media");
  const nothing = h("div");
  const [show, more] = inPortions(12, (some) => {
    for (const [key, series] of some) if (!cards.has(key)) cards.set(key, titleCard(series[0]));
    arrange(grid, some.map(([key]) => cards.get(key).element));
    return Promise.all(some.map(([key, series]) => cards.get(key).update(series)));
  });

  function draw() {
    const wanted = search.value.toLowerCase();
    const matching = titles.filter(([, [{ title }]]) => title.toLowerCase().includes(wanted));
    search.hidden = titles.length < 5 && !wanted;
    fill(nothing, !matching.length && (titles.length ? empty("No title matches") : noMedia()));
    nothing.hidden = matching.length > 0;
    return show(matching);
  }

  const oninput = () => (state.set({ title: search.value }), draw());
  const search = h("input.by-title", { type: "search", placeholder: "Filter by title", "aria-label": "Filter by title", value: state.get("title"), hidden: true, oninput });
  fill(panel, search, nothing, grid, more);
  const take = (all) => {
    titles = [...Map.groupBy(all, ({ kind, title }) => `${kind} ${title}`)];
    return draw();
  };
  await watch(trial, () => get(`trials/${trial.id}/media`), take, { signal });
}

const noMedia = () =>
  empty("No media", "Images, histograms, tables and figures appear here.", h("pre", 'run.log_image("samples", "input", image, step=step)'));

/** Moving an element would take its focus, so those that are in place are left there. */
function arrange(holder, elements) {
  for (const child of [...holder.children]) if (!elements.includes(child)) child.remove();
  elements.forEach((element, index) => holder.children[index] === element || holder.insertBefore(element, holder.children[index]));
}

/** One slider moves all of a title's series. At its end it follows the newest step. */
function titleCard({ kind, title }) {
  const choice = `${kind}.${title}`;
  const viewers = new Map();
  let [steps, allSeries] = [[], []];
  const items = h(".media-items", { class: kind });
  const [show, more] = inPortions(kind === "image" ? 24 : 4, (some) => {
    for (const { series } of some) if (!viewers.has(series)) viewers.set(series, viewer(kind, series));
    arrange(items, some.map(({ series }) => viewers.get(series).element));
    return Promise.all(some.map((one) => viewers.get(one.series).show(one, steps[slider.value])));
  });

  function draw() {
    label.textContent = `Step ${steps[slider.value].toLocaleString("en")}`;
    slider.setAttribute("aria-valuetext", label.textContent);
    return show(allSeries);
  }

  const oninput = () => (state.set({ [choice]: slider.value === slider.max ? null : steps[slider.value] }), draw());
  const slider = h("input", { type: "range", "aria-label": `Step of ${title}`, oninput });
  const label = h("span.muted.step");
  return {
    element: h("section.card.stack", h(".row.media-head", h("h2", title), slider, label), items, more),
    update(given) {
      allSeries = given;
      steps = [...new Set(given.flatMap((one) => one.steps))].sort((a, b) => a - b);
      const chosen = steps.map(String).indexOf(state.get(choice));
      Object.assign(slider, { max: steps.length - 1, hidden: steps.length < 2 });
      slider.value = chosen < 0 ? slider.max : chosen;
      return draw();
    },
  };
}
