// An experiment's config, as it was written or with every default.
import { get } from "../../lib/api.js";
import { card, fill, h } from "../../lib/dom.js";
import { source } from "../../lib/source.js";
import * as state from "../../lib/state.js";

export default async function (panel, signal, experiment) {
  const { written, resolved } = await get(`experiments/${experiment.id}/config`);
  const text = h("div");
  const draw = () => fill(text, source(defaults.checked ? resolved : written, "yaml"));
  const defaults = h("input", { type: "checkbox", checked: state.get("defaults") === "1", onchange: () => (state.set({ defaults: defaults.checked }), draw()) });
  draw();
  fill(panel, card(null, written !== resolved && h("label.inline", defaults, "With every default"), text));
}
