// The trials that are being compared, in the order they were chosen.
import { get, Refusal } from "../../lib/api.js";
import { MOST_TRIALS } from "../../lib/charts/curves.js";
import { Palette } from "../../lib/charts/palette.js";
import { toast } from "../../lib/dom.js";
import * as state from "../../lib/state.js";

const isId = (text) => /^\d{1,9}$/.test(text);

function limited(trials) {
  if (trials.length > MOST_TRIALS) toast(`At most ${MOST_TRIALS} trials can be compared, so the rest are left out.`);
  return trials.slice(0, MOST_TRIALS);
}

export class Selection {
  /** Rows of the trials' listing, each with a `label` and a `colour`. */
  trials = [];
  /** What the URL names that is no trial. */
  unknown = [];
  #palette = new Palette();
  #changes = new EventTarget();

  get ids() {
    return this.trials.map((trial) => trial.id);
  }

  async load() {
    const wanted = limited([...new Set(state.getAll("trial"))]);
    const ids = [...new Set(wanted.filter(isId).map(Number))];
    const found = ids.length ? (await get("trials", { filter: `id in (${ids})`, limit: MOST_TRIALS })).trials : [];
    this.unknown = wanted.filter((id) => !found.some((trial) => trial.id === Number(id)));
    this.#become(ids.flatMap((id) => found.filter((trial) => trial.id === id)));
  }

  add(trials) {
    this.#choose(limited([...this.trials, ...trials.filter((trial) => !this.ids.includes(trial.id))]));
  }

  remove(ids) {
    this.#choose(this.trials.filter((trial) => !ids.includes(trial.id)));
  }

  /** Call `show` now, and after each change until `signal` aborts. */
  watch(show, signal) {
    const showAgain = async () => {
      try {
        await show();
      } catch (error) {
        if (!(error instanceof Refusal)) throw error;
        toast(error.message);
      }
    };
    this.#changes.addEventListener("change", showAgain, { signal });
    return show();
  }

  #choose(trials) {
    this.unknown = [];
    state.set({ trial: trials.map((trial) => trial.id) });
    this.#become(trials);
  }

  #become(trials) {
    const colours = this.#palette.assign(trials.map((trial) => trial.id));
    // The id comes first, as a long label is cut short, and a fork's name begins as its original's.
    this.trials = trials.map((trial) => ({ ...trial, label: `#${trial.id} ${trial.name}`, colour: colours.get(trial.id) }));
    this.#changes.dispatchEvent(new Event("change"));
  }
}
