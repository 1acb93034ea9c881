// Decide which series share a chart, and what each line is called.
import { colour } from "./plot.js";
import { unitOf } from "./units.js";

const MOST_LINES = 10;
// Every report of a trial class has these, and they say nothing of how it went.
const COUNTERS = ["batches", "epochs"];

/**
 * A plan for each chart: its `key`, `title`, `note`, `unit`, the `series` in it, and its `lines`.
 * A line's `members` name the curves that it is drawn from.
 */
export function arrange(series, trials, { overlay, lead }) {
  const isCounter = ({ name }) => COUNTERS.includes(name);
  if (!overlay) return byTitle(series.toSorted((a, b) => isCounter(a) - isCounter(b)), trials[0]);
  const isLead = ({ group, name }) => (group === "validation" && name === lead) || `${group}.${name}` === lead;
  const rank = (one) => (isLead(one) ? 0 : isCounter(one) ? 3 : one.group === "validation" ? 1 : 2);
  const lines = linesOfTrials(trials);
  return series.toSorted((a, b) => rank(a) - rank(b)).map((one) => ({
    key: `${one.group}:${one.name}`,
    title: one.name,
    note: one.group,
    unit: unitOf(one),
    isLead: isLead(one),
    series: [one],
    get lines() {
      return lines.map((line) => ({ ...line, members: line.ids.map((id) => memberOf(id, one)) }));
    },
  }));
}

/** A line for each cohort, and for each trial that is in none. */
export function linesOfTrials(trials) {
  const cohorts = Map.groupBy(trials, (trial) => trial.cohort ?? trial.id);
  return [...cohorts].map(([key, [first, ...others]]) => ({
    key: String(key),
    label: first.cohort ?? first.label ?? `Trial ${first.id}`,
    colour: first.colour ?? colour(first.id),
    ids: [first, ...others].map((trial) => trial.id),
  }));
}

const memberOf = (trialId, { group, name }) => ({ trialId, group, name });

function split(name) {
  const [, title, rest] = /^([^/]+)\/(.+)$/s.exec(name) ?? [null, name, ""];
  return { title, rest };
}

function byTitle(series, trial) {
  const titled = Map.groupBy(series, (one) => [split(one.name).title, unitOf(one)].filter(Boolean).join(":"));
  return [...titled].flatMap(([key, all]) => {
    const parts = Math.ceil(all.length / MOST_LINES);
    return Array.from({ length: parts }, (_, part) => {
      const some = all.slice(part * MOST_LINES, (part + 1) * MOST_LINES);
      return {
        key: part ? `${key}/${part + 1}` : key,
        title: split(some[0].name).title,
        note: parts > 1 ? `${part + 1} of ${parts}` : unitOf(some[0]),
        unit: unitOf(some[0]),
        series: some,
        hasLegend: true,
        lines: linesOfSeries(some, trial),
      };
    });
  });
}

function linesOfSeries(series, trial) {
  const isMixed = series.some((one) => one.group !== series[0].group);
  const trainingFirst = series.toSorted((a, b) => (b.group === "training") - (a.group === "training"));
  return trainingFirst.map((one, index) => {
    const { rest } = split(one.name);
    return {
      key: `${one.group}:${one.name}`,
      label: [rest, (isMixed || !rest) && one.group].filter(Boolean).join(" · "),
      colour: colour(index),
      members: [memberOf(trial.id, one)],
    };
  });
}
