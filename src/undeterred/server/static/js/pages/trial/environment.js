// How a trial was started: its command, machine, git commit and packages.
import { get, url } from "../../lib/api.js";
import { card, empty, facts, fill, h } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { watch } from "../../lib/live.js";
import { download } from "../../lib/parts.js";
import { source } from "../../lib/source.js";
import * as state from "../../lib/state.js";

export default async function (panel, signal, trial) {
  const draw = ({ command, machine, git, packages }) => {
    if (!(command || machine || git || packages)) return fill(panel, empty("Nothing recorded", "The command, machine, git commit and packages appear here."));
    fill(panel, h(".grid", command && commandCard(command), machine && machineCard(machine), git && gitCard(git)), git && changes(git, trial), packages && packageList(packages));
  };
  await watch(trial, () => get(`trials/${trial.id}/environment`), draw, { signal });
}

const mono = (text) => text && h("span.mono", text);
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);

function commandCard({ argv, module, interpreter, python, folder }) {
  const words = module ? ["python", "-m", module, ...argv.slice(1)] : argv;
  return card("Command", h("pre.wrapped", words.map(quoted).join(" ")), facts([["Folder", mono(folder)], ["Interpreter", mono(interpreter)], ["Python", python]]));
}

function machineCard({ host, platform, cpus, gpus }) {
  const kinds = [...Map.groupBy(gpus, String)].map(([name, all]) => `${all.length} × ${name}`);
  return card("Machine", facts([["Host", host], ["Platform", platform], ["CPUs", cpus], ["GPUs", kinds.join(", ") || "none"]]));
}

function gitCard({ root, remote, branch, commit, diff, untracked }) {
  const listed = untracked.length > 0 ? h("details", h("summary", format.count(untracked.length, "path")), h("pre", untracked.join("\n"))) : null;
  return card("Git", facts([["Commit", mono(commit) ?? "none yet"], ["Branch", branch], ["Remote", mono(remote)], ["Folder", mono(root)], ["Changes", diff === "" ? "none" : "uncommitted, below"], ["Untracked", listed]]));
}

function changes({ diff, diff_artifact: name }, trial) {
  if (diff === "") return null;
  if (diff) return card("Uncommitted changes", source(diff, "diff"));
  const whole = name ? download(url(`trials/${trial.id}/artifacts/download`, { name }), "the diff") : h("a", { href: `experiments/${trial.experiment_id}?tab=code` }, "See the code as it ran.");
  return card("Uncommitted changes", h(".row", h("span.muted", "The diff is too large to show."), whole));
}

function packageList(packages) {
  const list = h("ul.packages");
  const draw = () => {
    const matching = Object.entries(packages).filter(([name]) => name.includes(search.value.trim().toLowerCase()));
    fill(list, matching.length ? matching.map(([name, version]) => h("li", h("span", name), h("span.mono.muted", version))) : h("li.muted", "No package matches."));
  };
  const oninput = () => (state.set({ package: search.value }), draw());
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter the packages", value: state.get("package"), oninput });
  draw();
  return card(null, h(".row", h("h2.grow", format.count(Object.keys(packages).length, "package")), search), list);
}
