// Where a trial's time went. catalog/results/timeline.py says how each phase is inferred.
import { get } from "../../lib/api.js";
import { card, fill, h } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { redraw, watch } from "../../lib/live.js";
import { plainTable } from "../../lib/table.js";
import { outcomeOf } from "./resumes.js";

const PHASES = {
  queued: ["Queued", "Before the first attempt, including any pause"],
  starting: ["Starting", "Up to the first result: imports, data, the model, and the work for that result"],
  training: ["Training", "Up to each training report"],
  validating: ["Validating", "From a step's training report to its validation"],
  checkpointing: ["Checkpointing", "Up to each checkpoint, without what is written in the background"],
  running: ["Running", "Work that no report names"],
  finishing: ["Finishing", "From the last result to the exit"],
  paused: ["Paused", "Between attempts, including the wait for a slot"],
  restarting: ["Restarting", "From a failure to the next attempt"],
  unknown: ["Unknown", "From the last result until the process was found to have vanished"],
};

export default async function (panel, signal, trial) {
  const holder = h(".stack");
  fill(panel, holder);
  const draw = (spans) => redraw(holder, card("Attempts", chart(spans, trial)), totals(spans));
  await watch(trial, () => get(`trials/${trial.id}/timeline`), draw, { signal, seconds: 5 });
}

/** Each attempt has the whole width, since a pause of days would leave it none on a shared axis. */
function chart(spans, { attempts }) {
  const lane = (span) => {
    const length = format.duration(span.end - span.start);
    if (span.attempt === null) return h("p.muted.wait", swatch(span.stretches[0].phase), `${PHASES[span.stretches[0].phase][0]} for ${length}`);
    const { outcome, resumed_step, error } = attempts.find(({ number }) => number === span.attempt) ?? {};
    const about = [format.moment(span.start), length, resumed_step != null && `from step ${format.count(resumed_step)}`, outcomeOf(outcome)];
    const parts = span.stretches.length ? span.stretches.map(({ phase, start, end }) => [phase, end - start]) : Object.entries(span.seconds);
    return h(
      ".stack.tight",
      h(".row", h("h3", `Attempt ${span.attempt}`), h("span.muted", about.filter(Boolean).join(" · "), !span.stretches.length && " · too many phases to draw in order")),
      h(".phases", { role: "img", "aria-label": Object.entries(span.seconds).map(described).join(", ") }, parts.map((part) => h("span.phase", { class: part[0], title: described(part), style: `width: ${(100 * part[1]) / (span.end - span.start)}%` }))),
      error && h("details", h("summary.leak", "Its error"), h("pre", error)),
    );
  };
  return spans.map(lane);
}

const described = ([phase, seconds]) => `${PHASES[phase][0]}: ${format.duration(seconds)}`;
const swatch = (phase) => h("span.phase.swatch", { class: phase });

function totals(spans) {
  const whole = spans.at(-1).end - spans[0].start;
  const rows = Object.entries(PHASES).map(([phase, [name, meaning]]) => {
    const seconds = spans.reduce((sum, span) => sum + (span.seconds[phase] ?? 0), 0);
    return seconds > 0 && h("tr", h("th", { scope: "row" }, swatch(phase), name), h("td.number", format.duration(seconds)), h("td.number", `${((100 * seconds) / whole).toFixed(1)}%`), h("td.muted.meaning", meaning));
  });
  return plainTable("Phases", [h("th", "Phase"), h("th.number", "Time"), h("th.number", "Share"), h("th.meaning", "How it is told")], rows);
}
