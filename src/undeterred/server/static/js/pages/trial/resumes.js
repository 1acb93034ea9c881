// A trial's attempts, and how each resume compared with the run before it.
import { h } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { plainTable, timeCell } from "../../lib/table.js";

const OUTCOMES = { preempted: "paused", invalid_hp: "invalid hyperparameters", refused: "failed", disk_full: "disk full" };
const CHANGES_SHOWN = 8;

export const outcomeOf = (outcome) => OUTCOMES[outcome] ?? outcome;

/** Such as "2 exact, 1 differs". */
export const tally = (resumes) => [...Map.groupBy(resumes, ({ verdict }) => verdict)].map(([verdict, all]) => `${all.length} ${verdict}`).join(", ");

/** The first resume that differs, and the first that changed the environment. */
export function resumeWarnings({ resumes }) {
  const differing = resumes.find(({ difference }) => difference);
  const changed = resumes.find(({ changes }) => changes.some(({ kind }) => kind !== "hparam"));
  if (!(differing || changed)) return null;
  const which = ({ attempt, step }) => `Attempt ${attempt}${step ? `, from step ${format.count(step)},` : ""}`;
  return h(
    ".stack.tight",
    { role: "alert" },
    differing && h("p.notice.error", h("strong", "The resume was not exact. "), `${which(differing)} ${check(differing)}.`),
    changed && h("p.notice", h("strong", "The environment changed. "), `${which(changed)} had ${listed(changed.changes)}.`),
  );
}

export function attemptTable({ attempts, resumes }) {
  const byAttempt = new Map(resumes.map((resume) => [resume.attempt, resume]));
  const rows = attempts.map(({ number, started, outcome, error, resumed_step }) => {
    const resume = byAttempt.get(number);
    return h(
      "tr",
      h("th", { scope: "row" }, number),
      h("td", timeCell(started)),
      h("td.wraps", error ? h("details", h("summary", outcomeOf(outcome)), h("pre", error)) : (outcomeOf(outcome) ?? "running")),
      h("td.number", resumed_step != null && format.count(resumed_step)),
      h("td.wraps", { class: resume?.difference && "leak" }, resume && check(resume)),
      h("td.wraps", resume && listed(resume.changes)),
    );
  });
  return plainTable("Attempts", [h("th", "Attempt"), h("th", "Started"), h("th", "Outcome"), h("th.number", "From step"), h("th", "Resume"), h("th", "Changed")], rows);
}

/** With every digit, since two values may differ only in their last. */
function check({ difference: first, points, noise }) {
  if (first) return `differs at step ${format.count(first.step)}, where ${first.group}.${first.name} was ${first.before} and is now ${first.after}`;
  if (!points) return "unchecked, as nothing was repeated";
  return `exact in ${format.count(points, "repeated point")}${noise ? `, but for a GPU's rounding (up to ${noise.toPrecision(1)})` : ""}`;
}

function listed(changes) {
  const shown = (value) => (value == null || value.length === 0 ? "none" : typeof value === "object" ? JSON.stringify(value) : value);
  const texts = changes.slice(0, CHANGES_SHOWN).map(({ name, before, after }) => `${name} ${shown(before)} → ${shown(after)}`);
  return texts.join(", ") + (changes.length > CHANGES_SHOWN ? ` and ${changes.length - CHANGES_SHOWN} more` : "");
}
