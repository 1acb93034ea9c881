// The menus that narrow a list by project, label, state and archiving.
import { get } from "../api.js";
import { h, select } from "../dom.js";
import * as state from "../state.js";

const STATES = ["Running", "Queued", "Paused", "Completed", "Canceled", "Error"];

export const FACETS = ["project", "label", "state", "archived"];

/** As the API takes them. What is archived stays out of sight until it is asked for. */
export const chosenFacets = () => ({
  project_id: state.get("project"),
  label: state.get("label"),
  state: state.get("state").toUpperCase(),
  archived: state.get("archived") === "shown" ? null : state.get("archived") === "only",
});

export async function facets(onChange) {
  const [projects, labels] = await Promise.all([get("projects"), get("labels")]);
  const used = projects.filter((project) => project.experiment_count || String(project.id) === state.get("project"));
  const nameOf = ({ id, name, workspace }) =>
    used.some((other) => other.name === name && other.id !== id) ? `${workspace} / ${name}` : name;
  const names = new Set([...labels.map((label) => label.name), ...state.getAll("label")]);
  const menu = (label, options) => {
    const key = label.toLowerCase();
    return select(label, options, state.get(key), (value) => onChange({ [key]: value }));
  };
  return h(
    ".row.facets",
    menu("Project", [["", "All"], ...used.map((project) => [String(project.id), nameOf(project)])]),
    menu("Label", [["", "All"], ...[...names].sort()]),
    menu("State", [["", "All"], ...STATES.map((word) => [word.toLowerCase(), word])]),
    menu("Archived", [["", "Hidden"], ["shown", "Shown"], ["only", "Only"]]),
  );
}
