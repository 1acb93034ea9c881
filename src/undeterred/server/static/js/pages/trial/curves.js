// A trial's curves, or with `groups` just some of them, such as the machine's.
import { curves } from "../../lib/charts/curves.js";

export default async function (panel, signal, trial, { groups } = {}) {
  const view = curves({ signal, groups, overlay: false });
  panel.append(view.element);
  await view.show([trial]);
}
