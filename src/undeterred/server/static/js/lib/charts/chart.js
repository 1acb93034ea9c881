// One chart's card. It fetches and draws only while it is in view.
import { get, Refusal, url } from "../api.js";
import { fill, h } from "../dom.js";
import { menu } from "../menu.js";
import { figure } from "./figure.js";
import { hideTip, showTip } from "./hover.js";
import { legend } from "./legend.js";
import { erase, plot } from "./plot.js";
import { dragged, KEYS_HELP, pressed, readZoom, writeZoom } from "./zoom.js";

const POINTS_PER_CHART = 24000;
const isTouch = matchMedia("(pointer: coarse)").matches;

export class Chart {
  #choices;
  #plan;
  #milestones = [];
  #isInView = false;
  #isDrawing = false;
  #drawn = { summary: null, readings: [], range: [0, 1] };
  #answers = {};

  #title = h("h3");
  #warnings = h("span.warnings");
  #legend = h("div");
  #downloads = h(".downloads");
  #problem = h("p.notice.error", { hidden: true });
  #reset = h("button.quiet.reset", { hidden: true, onclick: () => this.#resetByButton() }, "Reset zoom");
  #widen = h("button.quiet", { onclick: () => this.#choices.toggle("resized", this.#plan.key) });
  #plot = h(".plot", { tabindex: 0, role: "group", "aria-description": KEYS_HELP, onkeydown: (event) => this.#onKey(event), onpointerleave: hideTip });
  #observer = new IntersectionObserver((entries) => this.#onView(entries.at(-1)), { rootMargin: "150px" });

  constructor(plan, choices) {
    [this.#plan, this.#choices] = [plan, choices];
    const [csv] = menu("CSV", this.#downloads, () => this.#listDownloads());
    Object.assign(csv, { className: "quiet", title: "Download every point" });
    const header = h("header", this.#title, this.#warnings, this.#reset, csv, this.#downloads, this.#widen);
    this.element = h("section.card.chart", header, this.#problem, this.#plot, this.#legend);
    this.#observer.observe(this.element);
  }

  update(plan, milestones) {
    [this.#plan, this.#milestones] = [plan, milestones];
    const isWide = Boolean(plan.isLead) !== this.#choices.getAll("resized").includes(plan.key);
    this.element.classList.toggle("wide", isWide);
    this.#widen.textContent = isWide ? "Shrink" : "Enlarge";
    const title = [plan.title, plan.note].filter(Boolean).join(" ");
    if (this.#title.title !== title) fill(this.#title, plan.title, plan.note && h("span.muted", ` ${plan.note}`)).title = title;
    this.#plot.setAttribute("aria-label", `Chart of ${title}`);
    this.#reset.hidden = !this.#zoom;
    legend(this.#legend, plan.hasLegend ? plan.lines : [], this.#choices);
    this.#catchUp();
  }

  remove() {
    this.#isInView = false;
    this.#observer.disconnect();
    erase(this.#plot);
    this.element.remove();
    hideTip();
  }

  get #zoom() {
    return readZoom(this.#choices, this.#plan.key);
  }

  #zoomTo(zoom) {
    writeZoom(this.#choices, this.#plan.key, zoom);
  }

  #resetByButton() {
    this.#plot.focus({ preventScroll: true });
    this.#zoomTo(null);
  }

  #onKey(event) {
    const zoom = pressed(event.key, this.#zoom?.x ?? this.#drawn.range);
    if (zoom === undefined || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    this.#zoomTo(zoom);
  }

  #onView({ isIntersecting }) {
    this.#isInView = isIntersecting;
    this.#catchUp();
  }

  /** Everything that the drawing depends on. */
  #wanted() {
    const { axis, isLog, smoothing } = this.#choices;
    const { lines, series, unit } = this.#plan;
    const hidden = this.#choices.getAll("hide");
    const isWide = this.element.classList.contains("wide");
    const shown = lines.filter((line) => !hidden.includes(line.key));
    return { axis, isLog, smoothing, unit, series, lines: shown, isWide, zoom: this.#zoom, milestones: this.#milestones };
  }

  /** One drawing at a time, always of the newest choices, and none in the middle of a drag. */
  async #catchUp() {
    if (this.#isDrawing || !this.#isInView || document.querySelector(".dragcover")) return;
    const wanted = this.#wanted();
    const summary = JSON.stringify(wanted);
    if (summary === this.#drawn.summary) return;
    this.#isDrawing = true;
    this.element.setAttribute("aria-busy", true);
    try {
      const curves = await this.#fetch(wanted);
      if (this.#isInView) this.#drawn = { summary, ...(await this.#draw(curves, wanted)) };
      this.#problem.hidden = true;
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      fill(this.#problem, error.message).hidden = false;
      return;
    } finally {
      this.#isDrawing = false;
      this.element.removeAttribute("aria-busy");
    }
    this.#catchUp();
  }

  /** A curve that came whole needs no detail, and its line still reaches the edges of a zoom. */
  async #fetch({ axis, zoom, series }) {
    const members = this.#plan.lines.flatMap((line) => line.members);
    const distinct = (field) => [...new Set(members.map((member) => member[field]))];
    const points = Math.min(Math.max(Math.round(POINTS_PER_CHART / members.length), 400), 2000);
    const query = { trial: distinct("trialId"), group: distinct("group"), name: distinct("name"), axis, points };
    const whole = await this.#ask("whole", query, series);
    if (!zoom?.x || whole.every((curve) => !curve.means)) return whole;
    const margin = (zoom.x[1] - zoom.x[0]) / 10;
    const detail = await this.#ask("detail", { ...query, start: zoom.x[0] - margin, end: zoom.x[1] + margin }, series);
    return [...whole.filter((curve) => !curve.means), ...detail];
  }

  /** `series` has counts of points, so it changes whenever the answer would. */
  async #ask(slot, query, series) {
    const question = JSON.stringify([query, series]);
    if (this.#answers[slot]?.question !== question) this.#answers[slot] = { question, curves: await get("curves", query) };
    return this.#answers[slot].curves;
  }

  async #draw(curves, wanted) {
    const curveOf = ({ trialId, group, name }) => curves.find((one) => one.trial_id === trialId && one.group === group && one.name === name) ?? [];
    const lines = wanted.lines.map((line) => ({ ...line, curves: line.members.flatMap(curveOf) })).filter((line) => line.curves.length);
    const { traces, layout, warnings, readings, range } = figure(lines, wanted.milestones, { ...wanted, width: this.#plot.clientWidth });
    fill(this.#warnings, warnings.map((text) => h("span.badge.error", text)));
    // On a touch screen a drag scrolls the page, until the chart is enlarged.
    const dragmode = isTouch && !wanted.isWide ? false : "zoom";
    await plot(this.#plot, traces, { ...layout, dragmode }, { doubleClick: false, showAxisDragHandles: false });
    if (!this.#drawn.summary && this.#plot.isConnected) this.#listen();
    return { readings, range };
  }

  #listen() {
    this.#plot.on("plotly_relayout", (changes) => this.#zoomTo(dragged(changes, this.#plot.layout, this.#zoom)));
    this.#plot.on("plotly_doubleclick", () => this.#zoomTo(null));
    this.#plot.on("plotly_hover", (event) => showTip(event, this.#drawn.readings, { axis: this.#choices.axis, unit: this.#plan.unit }));
    this.#plot.on("plotly_unhover", hideTip);
  }

  #listDownloads() {
    const has = ({ trialId, name, group }) => this.#answers.whole?.curves.some((one) => one.trial_id === trialId && one.name === name && one.group === group);
    const links = this.#plan.lines.flatMap(({ label, members }) =>
      members.filter(has).map(({ trialId, group, name }) =>
        h("a", { href: url(`trials/${trialId}/series.csv`, { group, name }), download: true }, members.length > 1 ? `Trial ${trialId}` : label),
      ),
    );
    fill(this.#downloads, links);
  }
}
