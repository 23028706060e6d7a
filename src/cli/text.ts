import type { ParkedCounts } from "../index.ts";
import { printable } from "../support/describe.ts";

function clip(text: string, width: number): string {
  return text.length > width ? `${text.slice(0, width - 1).replace(/[\ud800-\udbff]$/, "")}…` : text;
}

/** Long keys often differ only at their ends, so the middle goes. */
export function shortKey(key = "-"): string {
  return key.length > 40 ? clip(key, 24) + key.slice(-16).replace(/^[\udc00-\udfff]/, "") : key;
}

/** `toLocaleString` takes tens of milliseconds to start. */
export function digits(count: number): string {
  return String(count).replace(/\B(?=(\d{3})+$)/g, ",");
}

export function counted(count: number, noun: string): string {
  return `${digits(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function parkedKeys({ keys, events }: ParkedCounts): string {
  return `${counted(keys, "parked key")}, with ${counted(events, "event")} behind ${keys === 1 ? "it" : "them"}`;
}

/** An ISO 8601 time without its fraction. */
export function toSeconds(time: string): string {
  return time.replace(/\.\d+Z$/, "Z");
}

export const UNITS: [name: string, ms: number][] = Object.entries({
  d: 86_400_000,
  h: 3_600_000,
  m: 60_000,
  s: 1000,
  ms: 1,
});

/** A bare number is no age, since 30 meant as days and read as milliseconds would delete or skip the history. */
export function parseAge(text: string): number | undefined {
  const [, count, unit] = /^(\d+)([a-z]+)$/.exec(text) ?? [];
  const ms = Number(count) * (UNITS.find(([name]) => name === unit)?.[1] ?? NaN);
  return Number.isSafeInteger(ms) ? ms : undefined;
}

export function duration(ms: number): string {
  const seconds = Math.max(0, Math.round(ms / 1000));
  if (seconds < 120) return `${seconds}s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)}m`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)}h` : `${Math.round(seconds / 86_400)}d`;
}

/** Numbers go to the right. The last column is cut to fit `width`. */
export function table(head: readonly string[], rows: readonly (string | number)[][], width = Infinity): string[] {
  const cells = [head, ...rows].map((row) =>
    row.map((cell) => (typeof cell === "number" ? digits(cell) : printable(cell))),
  );
  const widths = head.map((_, column) => cells.reduce((most, row) => Math.max(most, row[column]?.length ?? 0), 0));
  const before = widths.slice(0, -1).reduce((sum, each) => sum + each + 2, 0);
  const isNumeric = head.map((_, column) => rows.some((row) => typeof row[column] === "number"));
  const pad = (cell: string, column: number): string => {
    if (isNumeric[column]) return cell.padStart(widths[column] ?? 0);
    return column < head.length - 1 ? cell.padEnd(widths[column] ?? 0) : clip(cell, Math.max(24, width - before));
  };
  return cells.map((row) => row.map(pad).join("  ").trimEnd());
}

/** Labelled values, one a line, without the missing ones. */
export function fields(values: Record<string, string | number | undefined>): string[] {
  const present = Object.entries(values).filter(([, value]) => value !== undefined);
  const width = Math.max(...present.map(([label]) => label.length));
  return present.map(([label, value]) => `${label.padEnd(width)}  ${value}`);
}
