// The rate limits that tenants and datasets have in common.

/** @import {Answers, Field} from "./fields.js" */
import { exactSize } from "./format.js";

/**
 * @param {import("./types.js").Rate} [rate]
 * @returns {Field[]}
 */
export function rateFields(rate) {
  return [
    { name: "iops", label: "Most IOPS", value: rate?.iops, placeholder: "No limit" },
    {
      name: "bandwidth",
      label: "Most bytes a second",
      value: exactSize(rate?.bytes_per_second),
      placeholder: "No limit",
    },
  ];
}

/**
 * Zero removes a limit.
 * @param {Answers} answers
 */
export function rateFrom(answers) {
  return { iops: answers.whole("iops") ?? 0, bytes_per_second: answers.size("bandwidth") ?? 0 };
}
