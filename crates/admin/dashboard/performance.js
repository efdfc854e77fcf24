// The cluster's load, now and in the past, and the datasets that cause it.

/** @import {History, Load, Top} from "./types.js" */
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { bytes, latency, number, speed } from "./format.js";
import { seesCluster } from "./identity.js";
import { read, redraw } from "./store.js";
import { card, datasetLink, table, tile } from "./widgets.js";

const SPANS = { live: "Live", day: "Day", month: "Month", year: "Year" };

/** @type {Parameters<typeof chart>[1][]} */
const CHARTS = [
  {
    title: "IOPS",
    format: number,
    series: [
      { label: "Read", value: (sample) => sample.read_iops },
      { label: "Write", value: (sample) => sample.write_iops },
      { label: "Other", value: (sample) => sample.other_iops },
    ],
  },
  {
    title: "Throughput",
    format: speed,
    binary: true,
    series: [
      { label: "Read", value: (sample) => sample.read_bytes_per_second },
      { label: "Write", value: (sample) => sample.write_bytes_per_second },
    ],
  },
  {
    title: "Latency",
    format: latency,
    series: [
      { label: "Mean", value: (sample) => sample.latency_us },
      { label: "99th percentile", value: (sample) => sample.p99_us },
    ],
  },
  {
    title: "Raw capacity",
    format: bytes,
    binary: true,
    series: [
      { label: "Used", value: (sample) => sample.raw_used_bytes },
      { label: "Total", value: (sample) => sample.raw_total_bytes, limit: true },
    ],
  },
];

let span = "live";

/** @param {Load} load */
const iops = (load) => load.read_iops + load.write_iops + load.other_iops;
/** @param {Load} load */
const throughput = (load) => load.read_bytes_per_second + load.write_bytes_per_second;

export function charts() {
  /** @type {History | undefined} */
  const history = read(`/history?span=${span}`, span === "live" ? 2 : 60);
  const choices = Object.entries(SPANS).map(([key, label]) => {
    const onclick = () => {
      span = key;
      redraw();
    };
    return h("button", { "aria-pressed": String(key === span), onclick }, label);
  });
  const picker = h("div.segments", { role: "group", "aria-label": "Time span" }, choices);
  return [
    h("div.section", {}, h("h2", {}, "Performance"), picker),
    h(
      "div.columns",
      {},
      CHARTS.map((one) => chart(history, one)),
    ),
  ];
}

export function loadTile() {
  /** @type {Top | undefined} */
  const top = read("/top");
  if (!top) return tile("Load", "–");
  const { total } = top;
  const about =
    total.latency_us === null ? "Idle" : `${speed(throughput(total))} at ${latency(total.latency_us)}`;
  return tile("Load", [number(iops(total)), h("small", {}, " IOPS")], about);
}

export function busiest() {
  /** @type {Top | undefined} */
  const top = read("/top");
  const list = table(top?.datasets.slice(0, 10), {
    key: (row) => row.name,
    columns: {
      Dataset: datasetLink,
      Tenant: seesCluster() && ((row) => row.tenant),
      IOPS: (row) => number(iops(row)),
      Read: (row) => speed(row.read_bytes_per_second),
      Write: (row) => speed(row.write_bytes_per_second),
      Latency: (row) => latency(row.latency_us),
    },
    figures: ["IOPS", "Read", "Write", "Latency"],
    none: "No client is reading or writing.",
  });
  return card("Busiest datasets", null, list);
}
