// Text with numbered lines, and a little colour for the kinds that we know.
import { fill, h } from "./dom.js";
import { inPortions } from "./parts.js";

const QUOTED = /"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'/.source;
const KEYWORDS = "and as assert async await break class continue def del elif else except finally for from if import in is lambda not or pass raise return try while with yield None True False";

// A group's name is the class of what it matches.
const TOKENS = {
  py: new RegExp(`(?<comment>#.*)|(?<string>"""[^]*?"""|'''[^]*?'''|${QUOTED})|\\b(?<keyword>${KEYWORDS.replaceAll(" ", "|")})\\b`, "g"),
  yaml: new RegExp(`(?<comment>(?<!\\S)#.*)|^[ -]*(?<keyword>[\\w./][\\w./-]*)(?=:(?: |$))|(?<string>${QUOTED})`, "gm"),
  diff: /^(?<file>diff .*)|^(?<comment>(?:index |--- (?:"?a\/|\/dev)|\+\+\+ (?:"?b\/|\/dev)).*)|^(?<keyword>@@.*)|^(?<added>\+.*)|^(?<removed>-.*)/gm,
};
TOKENS.yml = TOKENS.yaml;

/** `language` is a file name's suffix. */
export function source(text, language) {
  const view = h("pre.source", { tabindex: 0, class: language === "diff" ? "diff" : "numbered" });
  const line = (parts) => h("div", parts.map(([part, kind]) => (kind ? h("span", { class: kind }, part) : part)));
  const [show, more] = inPortions(3000, (some) => fill(view, some.map(line)));
  const lines = [[]];
  for (const [part, kind] of tokens(text.replace(/\n$/, ""), Object.hasOwn(TOKENS, language) && TOKENS[language])) {
    part.split("\n").forEach((piece, index) => (index ? lines.push([[piece, kind]]) : lines.at(-1).push([piece, kind])));
  }
  show(lines);
  return h(".stack", view, more);
}

function* tokens(text, pattern) {
  let reached = 0;
  for (const match of pattern ? text.matchAll(pattern) : []) {
    const [kind, part] = Object.entries(match.groups).find(([, found]) => found);
    const end = match.index + match[0].length;
    yield [text.slice(reached, end - part.length)];
    yield [part, kind];
    reached = end;
  }
  yield [text.slice(reached)];
}
