// What changed in the code from one of the chosen trials to another.
import { get, newestOnly } from "../../lib/api.js";
import { card, empty, facts, fill, h, select, toast } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { source } from "../../lib/source.js";
import * as state from "../../lib/state.js";

const FILES_OPEN = 10;

export function showCode(panel, signal, selection) {
  const body = h(".stack");
  const compare = newestOnly((pair) => get("comparisons/code", pair));
  const chosen = (side) => selection.ids.find((id) => id === Number(state.get(side)));

  function pair() {
    const old = chosen("old") ?? selection.ids[0];
    return { old, new: chosen("new") ?? selection.ids.find((id) => id !== old) };
  }

  async function show() {
    const found = await compare(pair());
    fill(body, found.files ? snapshots(found) : revisions(found));
  }

  function chooser(side, label) {
    const options = selection.trials.map((trial) => [trial.id, trial.label]);
    return select(label, options, pair()[side], (id) => {
      state.set({ ...pair(), [side]: id });
      show().catch((error) => toast(error.message));
    });
  }

  return selection.watch(() => {
    if (selection.trials.length < 2) return fill(panel, empty("Add another trial", "Code is compared between two."));
    fill(panel, h(".row", chooser("old", "From"), chooser("new", "To")), body);
    return show();
  }, signal);
}

function snapshots({ files }) {
  if (!files.length) return empty("The same code", "Their snapshots hold the same files.");
  return [h("p.muted", `${format.count(files.length, "file")} changed.`), files.map((file, index) => change(file, index < FILES_OPEN))];
}

/** A diff is only laid out once it is opened. */
function change({ path, change, diff }, open) {
  const content = () => {
    if (diff) return source(diff.replace(/^--- .*\n\+\+\+ .*\n/, ""), "diff");
    return h("p.muted", diff === null ? "This is not text, or is too long to compare line by line." : "The file is empty.");
  };
  const ontoggle = () => details.children.length === 1 && details.append(content());
  const details = h("details.card.file-change", { open, ontoggle }, h("summary", h("span.mono", path), " ", h("span.tag", change)));
  return details;
}

function revisions({ old, new: later }) {
  return [h("p", verdict(old, later)), h(".revisions", [old, later].map(revision))];
}

function verdict(old, later) {
  if (!old.commit || !later.commit) return "Their code cannot be compared, as they have neither both a snapshot nor both a git commit.";
  if (old.commit !== later.commit) return ["They ran different commits. To see what lies between: ", h("code", `git diff ${old.commit.slice(0, 12)} ${later.commit.slice(0, 12)}`)];
  if (old.uncommitted === null || later.uncommitted === null) return "They ran the same commit, with uncommitted changes that are too large to compare here.";
  if (old.uncommitted !== later.uncommitted) return "They ran the same commit, with different uncommitted changes.";
  if (!old.is_exact || !later.is_exact) return "They ran the same commit. Their uncommitted changes may differ in what was masked or left out.";
  const caveat = old.untracked.length || later.untracked.length ? " What was in the untracked files is not known." : "";
  return `They ran the same commit, with ${old.uncommitted ? "the same" : "no"} uncommitted changes.${caveat}`;
}

function revision({ trial_id: id, has_snapshot: hasSnapshot, commit, branch, remote, uncommitted, untracked }) {
  const known = [
    ["Commit", commit ? h("span.mono", commit) : "Not recorded"],
    ["Branch", branch],
    ["Remote", remote],
    ["Untracked", untracked.join(", ")],
    ["Snapshot", hasSnapshot ? "Yes" : "None"],
  ];
  return card(h("a", { href: `trials/${id}?tab=environment` }, `Trial ${id}`), facts(known), uncommitted ? source(uncommitted, "diff") : null);
}
