// Colours that stay with their lines while others come and go.
import { colour, COLOURS } from "./plot.js";

export class Palette {
  #slots = new Map();

  /** A new key takes the least used colour. A trial's id prefers the one it has on other pages. */
  assign(keys) {
    this.#slots = new Map([...this.#slots].filter(([key]) => keys.includes(key)));
    for (const key of keys) {
      if (this.#slots.has(key)) continue;
      const uses = (slot) => [...this.#slots.values()].filter((other) => other === slot).length;
      const preferred = typeof key === "number" ? key : 0;
      const slots = Array.from({ length: COLOURS }, (_, offset) => (preferred + offset) % COLOURS);
      this.#slots.set(key, slots.sort((a, b) => uses(a) - uses(b))[0]);
    }
    return new Map([...this.#slots].map(([key, slot]) => [key, colour(slot)]));
  }
}
