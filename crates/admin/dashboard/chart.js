// Charts over time. The plot stretches to any width, and the labels around it are ordinary text.

/** @import {History, Sample} from "./types.js" */
import { h } from "./dom.js";
import { moment } from "./format.js";
import { redraw } from "./store.js";

/**
 * @typedef {object} Series
 * @property {string} label
 * @property {(sample: Sample) => number | null} value
 * @property {boolean} [limit] It is a bound on the others: dashed, and not filled.
 */

const WIDTH = 1000;
const HEIGHT = 100;
const FEWEST_STEPS = 30;

/**
 * The time that is pointed at, which all charts share.
 * @type {number | null}
 */
let cursor = null;

/** @param {number | null} unix */
function point(unix) {
  cursor = unix;
  redraw();
}

/**
 * The least round number that is no less than `most`, and whose half is round too.
 * @param {number} most
 * @param {boolean} binary
 */
function ceiling(most, binary) {
  const unit = binary ? 1024 ** Math.floor(Math.log2(most) / 10) : 1;
  const decade = 10 ** Math.floor(Math.log10(most / unit));
  const round = ([1, 1.2, 1.6, 2, 3, 4, 5, 6, 8].find((step) => step * decade * unit >= most) ?? 10) * decade;
  return (binary && round >= 1000 ? 1024 : round) * unit;
}

/**
 * Splits a series where it has no value, or the node took no samples.
 * @param {History} history
 * @param {Series} series
 */
function runs({ samples, step_seconds }, { value }) {
  /** @type {[unix: number, value: number][][]} */
  const found = [];
  let last = -Infinity;
  for (const sample of samples) {
    const amount = value(sample);
    if (amount === null) continue;
    if (sample.unix - last > 2.5 * step_seconds) found.push([]);
    found.at(-1)?.push([sample.unix, amount]);
    last = sample.unix;
  }
  return found;
}

/**
 * @param {number} unix
 * @param {number} seconds What the axis spans.
 */
function tick(unix, seconds) {
  const date = new Date(unix * 1000);
  if (seconds > 2 * 86400) return date.toLocaleDateString(undefined, { month: "short", day: "numeric" });
  return date.toLocaleTimeString(undefined, { timeStyle: seconds < 900 ? "medium" : "short" });
}

/**
 * Moves the cursor by pointer or by arrow keys.
 * @param {Sample[]} samples
 * @param {number} start
 * @param {number} seconds
 */
function handlers(samples, start, seconds) {
  /** @param {PointerEvent} event */
  const follow = (event) => {
    const box = /** @type {Element} */ (event.currentTarget).getBoundingClientRect();
    const unix = start + ((event.clientX - box.left) / box.width) * seconds;
    const [nearest] = samples.toSorted((a, b) => Math.abs(a.unix - unix) - Math.abs(b.unix - unix));
    point(nearest?.unix ?? null);
  };
  /** @param {KeyboardEvent} event */
  const onkeydown = (event) => {
    const at = samples.findLastIndex(({ unix }) => unix <= (cursor ?? Infinity));
    const to = { ArrowLeft: Math.max(at - 1, 0), ArrowRight: at + 1, Home: 0, End: samples.length - 1 }[
      event.key
    ];
    if (to === undefined) return;
    event.preventDefault();
    point(samples[to]?.unix ?? cursor);
  };
  const leave = () => point(null);
  return { onpointermove: follow, onpointerdown: follow, onpointerleave: leave, onblur: leave, onkeydown };
}

/**
 * @param {History | undefined} history
 * @param {{title: string, series: Series[], format: (value: number) => string, binary?: boolean}} chart
 */
export function chart(history = { step_seconds: 2, samples: [] }, { title, series, format, binary = false }) {
  const { samples, step_seconds } = history;
  const end = samples.at(-1)?.unix ?? 0;
  const seconds = Math.max(end - (samples[0]?.unix ?? 0), FEWEST_STEPS * step_seconds);
  const start = end - seconds;
  const values = series.flatMap(({ value }) => samples.map((sample) => value(sample) ?? 0));
  const top = ceiling(Math.max(binary ? 1024 : 10, ...values), binary);
  const x = (/** @type {number} */ unix) => (((unix - start) / seconds) * WIDTH).toFixed(1);
  const y = (/** @type {number} */ value) => (HEIGHT - (value / top) * HEIGHT).toFixed(1);

  const shapes = series.map((one, index) => {
    const parts = runs(history, one).map((run) => {
      // The step of no length makes a lone sample a dot.
      const line = `M${run.map(([unix, value]) => `${x(unix)} ${y(value)}`).join("L")}h0`;
      return { line, area: `${line}V${HEIGHT}H${x(run[0]?.[0] ?? start)}z` };
    });
    return h(
      "g",
      { class: one.limit ? "limit" : `series${index}` },
      !one.limit && h("path.area", { d: parts.map(({ area }) => area).join("") }),
      h("path.line", { d: parts.map(({ line }) => line).join("") }),
    );
  });

  const pointed = samples.find(({ unix }) => unix === cursor);
  const shown = pointed ?? samples.at(-1);
  const legend = series.map(({ label, value, limit }, index) => {
    const amount = shown ? value(shown) : null;
    const figure = h("strong", {}, amount === null ? "–" : format(amount));
    return h("span", { class: limit ? "limit" : `series${index}` }, `${label} `, figure);
  });
  const times = pointed
    ? [moment(pointed.unix)]
    : [0, 0.5, 1].map((at) => tick(start + at * seconds, seconds));
  const label = `${title} over time. The arrow keys step through its values.`;
  return h(
    "figure.card.chart",
    {},
    h("figcaption", {}, h("h3", {}, title), h("div.legend", { "aria-live": pointed && "polite" }, legend)),
    h(
      "div.scale",
      {},
      [top, top / 2, 0].map((value) => h("span", {}, value ? format(value) : "0")),
    ),
    h(
      "div.plot",
      { tabindex: 0, role: "img", "aria-label": label, ...handlers(samples, start, seconds) },
      h(
        "svg",
        { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" },
        h("path.grid", { d: `M0 0H${WIDTH}M0 ${HEIGHT / 2}H${WIDTH}M0 ${HEIGHT}H${WIDTH}` }),
        shapes,
        pointed && h("path.cursor", { d: `M${x(pointed.unix)} 0V${HEIGHT}` }),
      ),
      !shown && h("p", {}, "No samples yet"),
    ),
    h("div.times", {}, shown && times.map((time) => h("span", {}, time))),
  );
}
