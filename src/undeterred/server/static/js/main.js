// Start the page that the server named. Its module's default export fills `main`.
import { empty, h } from "./lib/dom.js";

const main = document.querySelector("main");

addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
  }
});

try {
  const page = await import(`./pages/${main.dataset.page}.js`);
  await page.default(main, Number(main.dataset.id));
} catch (error) {
  const back = h("a", { href: "./" }, "Back to the experiments");
  main.replaceChildren(empty("This page cannot be shown", error.message, back));
  if (!("status" in error)) throw error; // A fault of ours, which the console should show.
} finally {
  main.removeAttribute("aria-busy");
}
