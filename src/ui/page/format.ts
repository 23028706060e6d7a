import type { ParkedCounts } from "../../index.ts";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const UNKNOWN = "–";

export function count(value: number | null | undefined): string {
  return typeof value === "number" ? whole.format(value) : UNKNOWN;
}

export function rate(value: number | null | undefined): string {
  return value && value < 9.95 ? value.toFixed(1) : count(value);
}

export function compact(value: number): string {
  return short.format(value);
}

export function plural(amount: number, noun: string): string {
  return `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

export function parkedKeys({ keys, events }: ParkedCounts): string {
  return `${plural(keys, "parked key")}, with ${plural(events, "event")} behind ${keys === 1 ? "it" : "them"}`;
}

export function duration(ms: number): string {
  const seconds = Math.max(0, Math.round(ms / 1000));
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86_400)} d`;
}

/** The time of day where the reader is. */
export function clock(time: number | string | undefined): string {
  const date = new Date(time ?? Number.NaN);
  return Number.isNaN(date.getTime()) ? UNKNOWN : date.toTimeString().slice(0, 8);
}

export function sum<Item>(items: readonly Item[], amountOf: (item: Item) => number): number {
  return items.reduce((total, item) => total + amountOf(item), 0);
}

/** Spells out the controls that would make the text around them read backwards. */
export function visible(text: string): string {
  return text.replace(/\p{Bidi_Control}/gu, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);
}
