// A line as a terminal would show it: its colours kept, and every other command dropped.

const COMMAND = /\x1b(?:\[([0-?]*)[ -/]*([@-~])|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~])?/g;
const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const COLOURS = ["grey", "red", "green", "yellow", "blue", "magenta", "cyan", ""];

/** Pairs of a text and its classes. */
export function styled(line) {
  const style = { colour: "", weight: "" };
  const pieces = [];
  const take = (text) => pieces.push([text.replace(UNPRINTABLE, ""), `${style.colour} ${style.weight}`.trim()]);
  const shown = line.replace(/\r+$/, "").split("\r").at(-1); // A progress bar writes over itself.
  let reached = 0;
  for (const { 0: whole, 1: codes, 2: command, index } of shown.matchAll(COMMAND)) {
    take(shown.slice(reached, index));
    if (command === "m") restyle(style, codes.split(";").map(Number));
    reached = index + whole.length;
  }
  take(shown.slice(reached));
  return pieces.filter(([text]) => text);
}

function restyle(style, codes) {
  while (codes.length) {
    const code = codes.shift();
    if (code === 0 || code === 22) style.weight = "";
    if (code === 0 || code === 38 || code === 39) style.colour = "";
    if (code === 1) style.weight = "bold";
    if (code % 60 >= 30 && code % 60 <= 37) style.colour = COLOURS[code % 10];
    // Exact colours were chosen for another background, so their arguments are skipped.
    if (code === 38 || code === 48) codes.splice(0, codes[0] === 5 ? 2 : 4);
  }
}
