// Line icons on a grid of 24, in the colour of the text around them.

import { h } from "./dom.js";

const RING = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0";

const PATHS = {
  overview: "M4 4h6v8H4zM14 4h6v4h-6zM14 12h6v8h-6zM4 16h6v4H4z",
  hardware: "M3 4h18v7H3zM3 13h18v7H3zM7 7.5h.01M7 16.5h.01M13 7.5h4M13 16.5h4",
  pools: "M12 3l9 4.5-9 4.5-9-4.5zM3 12l9 4.5 9-4.5M3 16.5l9 4.5 9-4.5",
  volume: "M4 6a8 3 0 1 0 16 0a8 3 0 1 0-16 0v12a8 3 0 0 0 16 0V6M4 12a8 3 0 0 0 16 0",
  share: "M3 5h6l2 3h10v11H3z",
  bucket: "M4 6.5a8 2.5 0 1 0 16 0a8 2.5 0 1 0-16 0l2 12a6 2 0 0 0 12 0l2-12",
  snapshots: "M3 8h4l2-3h6l2 3h4v11H3zM9 13a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
  tenants: "M5 21V3h10v18M15 9h4v12M3 21h18M9 7h2M9 11h2M9 15h2",
  keys: "M3 16a4 4 0 1 0 8 0a4 4 0 1 0-8 0M10 13l9-9M16 7l3 3M13 10l2 2",
  tokens: "M12 3l8 3v6c0 4-3 7.5-8 9c-5-1.5-8-5-8-9V6zM9 12l2 2 4-4",
  events: `${RING}M12 7v5l3 2`,
  audit: "M6 3h9l4 4v14H6zM10 12h5M10 16h5M10 8h2",
  forecasts: "M3 17l6-6 4 4 8-8M15 7h6v6",
  doctor: "M3 12h4l3-8 4 16 3-8h4",
  settings: "M4 7h9M17 7h3M4 17h3M11 17h9M13 7a2 2 0 1 0 4 0a2 2 0 1 0-4 0M7 17a2 2 0 1 0 4 0a2 2 0 1 0-4 0",
  good: `${RING}M8 12.5l3 3 5-6`,
  notice: `${RING}M12 11v5M12 8h.01`,
  warning: "M12 3.5l9.5 16.5h-19zM12 10v4M12 17h.01",
  critical: `${RING}M9 9l6 6M15 9l-6 6`,
  copy: "M9 9h11v11H9zM15 9V4H4v11h5",
  menu: "M4 6h16M4 12h16M4 18h16",
  leave: "M10 4H4v16h6M15 8l4 4-4 4M19 12H9",
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  return h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: PATHS[name] }));
}
