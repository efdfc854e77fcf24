// Numbers, sizes and times as people read and write them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

/**
 * About three significant digits.
 * @param {number} value
 */
function rounded(value) {
  return Number(value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0));
}

/** @param {number} value */
export function bytes(value) {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), UNITS.length - 1);
  return `${power ? rounded(value / 1024 ** power) : Math.round(value)}\u00a0${UNITS[power]}`;
}

/** @param {number} value */
export const speed = (value) => `${bytes(value)}/s`;

/** @param {number} value */
export const number = (value) => NUMBER.format(value < 10 ? value : Math.round(value));

/** @param {number} share */
export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);

/** @param {number | null} micros */
export function latency(micros) {
  if (micros === null) return "–";
  if (micros < 1000) return `${Math.round(micros)}\u00a0µs`;
  return micros < 1e6 ? `${rounded(micros / 1e3)}\u00a0ms` : `${rounded(micros / 1e6)}\u00a0s`;
}

/**
 * @param {number} amount
 * @param {string} noun
 */
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** @param {number} seconds */
export function duration(seconds) {
  /** @type {[string, number][]} */
  const units = [
    ["year", 365 * 86400],
    ["month", 30 * 86400],
    ["day", 86400],
    ["hour", 3600],
    ["minute", 60],
  ];
  const [unit, length] = units.find(([, size]) => seconds >= 2 * size) ?? ["second", 1];
  return count(Math.round(seconds / length), unit);
}

/** @param {number} unix */
export const moment = (unix) => MOMENT.format(unix * 1000);

/** @param {string} text */
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @param {import("./types.js").Rate} limits */
export function rate({ iops, bytes_per_second }) {
  const parts = [iops && `${number(iops)} IOPS`, bytes_per_second && speed(bytes_per_second)];
  return parts.filter(Boolean).join(", ") || "None";
}

/**
 * A size that `parseSize` reads back unchanged, for a form to start from.
 * @param {number | null | undefined} value
 */
export function exactSize(value) {
  if (!value) return "";
  const power = UNITS.findLastIndex((_, index) => value % 1024 ** index === 0);
  return `${value / 1024 ** power} ${UNITS[power]}`;
}

/**
 * Reads a size as the command line does, but wants its unit: in a form, a bare 10 hardly means ten bytes.
 * @param {string} text
 * @returns {number | undefined}
 */
export function parseSize(text) {
  const match = /^(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(?:i?b)?|b)$/i.exec(text);
  if (!match) return undefined;
  const exact = Number(match[1]) * 1024 ** " kmgtp".indexOf(match[2]?.toLowerCase() ?? " ");
  const value = Number.isInteger(exact) ? exact : Math.ceil(exact / 4096) * 4096;
  return Number.isSafeInteger(value) ? value : undefined;
}

/**
 * Splits `IP:PORT`, whose address may be in brackets.
 * @param {string} address
 */
export function hostAndPort(address) {
  const colon = address.lastIndexOf(":");
  return { host: address.slice(0, colon).replace(/^\[|\]$/g, ""), port: address.slice(colon + 1) };
}
