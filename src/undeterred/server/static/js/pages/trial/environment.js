// How a trial was started, and each of its attempts: command, machine, git commit and packages.
import { get, url } from "../../lib/api.js";
import { card, empty, facts, fill, h, select, toast } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { redraw, watch } from "../../lib/live.js";
import { download } from "../../lib/parts.js";
import { source } from "../../lib/source.js";
import * as state from "../../lib/state.js";
import { attemptTable } from "./resumes.js";

export default async function (panel, signal, trial) {
  const [history, details] = [h(".stack"), h(".stack")];
  const chosen = () => trial.attempts.find(({ number }) => String(number) === state.get("attempt"))?.number;
  const load = async () => {
    const attempt = chosen();
    return { attempt, ...(await get(`trials/${trial.id}/environment`, { attempt })) };
  };
  const choose = (attempt) => (state.set({ attempt }), load().then(draw, (error) => toast(error.message)));

  function drawHistory() {
    const options = [["", "the trial's start"], ...trial.attempts.map(({ number }) => [number, `attempt ${number}`])];
    redraw(history, trial.attempts.length > 1 && [attemptTable(trial), h(".row", select("Environment of", options, chosen() ?? "", choose))]);
    history.hidden = !history.children.length;
  }

  function draw({ attempt, command, arguments: args, hparams, machine, git, packages }) {
    if (attempt !== chosen()) return; // Another was chosen while this was on its way.
    const cards = [command && commandCard(command), machine && machineCard(machine), git && gitCard(git), valueCard("Arguments", args), valueCard("Hyperparameters", hparams)];
    if (!(cards.some(Boolean) || packages)) return fill(details, empty("Nothing recorded", "The command, machine, git commit and packages appear here."));
    fill(details, h(".grid", cards), git && changes(git, trial), packages && packageList(packages));
  }

  fill(panel, history, details);
  await Promise.all([watch(trial, () => [trial.attempts, trial.resumes], drawHistory, { signal }), watch(trial, load, draw, { signal })]);
}

function valueCard(title, values) {
  const pairs = format.leaves(values ?? {}).map(([name, value]) => [name, mono(JSON.stringify(value))]);
  return pairs.length > 0 && card(title, facts(pairs));
}

const mono = (text) => text && h("span.mono", text);
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);

function commandCard({ argv, module, interpreter, python, folder }) {
  const words = module ? ["python", "-m", module, ...argv.slice(1)] : argv;
  return card("Command", h("pre.wrapped", words.map(quoted).join(" ")), facts([["Folder", mono(folder)], ["Interpreter", mono(interpreter)], ["Python", python]]));
}

function machineCard({ host, platform, cpu, cpus, gpus, ranks, threads }) {
  const kinds = [...Map.groupBy(gpus, String)].map(([name, all]) => `${all.length} × ${name}`);
  return card("Machine", facts([["Host", host], ["Platform", platform], ["CPU", cpu], ["CPUs", cpus], ["GPUs", kinds.join(", ") || "none"], ["Ranks", ranks], ["Threads", threads]]));
}

function gitCard({ root, remote, branch, commit, diff, untracked, diff_masked: masked, diff_left_out: leftOut }) {
  const changed = diff === "" ? (leftOut ? "none recorded" : "none") : `uncommitted, below${masked ? ". Secrets are masked, so the patch may not apply." : ""}`;
  const missing = leftOut && h("pre", Object.entries(leftOut).map(([path, reason]) => `${path} (${reason})`).join("\n"));
  const listed = untracked.length > 0 ? h("details", h("summary", format.count(untracked.length, "path")), h("pre", untracked.join("\n"))) : null;
  return card("Git", facts([["Commit", mono(commit) ?? "none yet"], ["Branch", branch], ["Remote", mono(remote)], ["Folder", mono(root)], ["Changes", changed], ["Not in the diff", missing], ["Untracked", listed]]));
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
