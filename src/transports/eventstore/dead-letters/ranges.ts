/** Whole numbers, as ascending ranges from the first up to but without the second. No two touch. */
export type Ranges = [from: number, to: number][];

export function union(ranges: Ranges, more: Ranges): Ranges {
  const merged: Ranges = [];
  for (const [from, to] of [...ranges, ...more].sort((a, b) => a[0] - b[0])) {
    const last = merged.at(-1);
    if (last && from <= last[1]) last[1] = Math.max(last[1], to);
    else merged.push([from, to]);
  }
  return merged;
}

/** The first number from `number` on that is not in the ranges. */
export function skip(ranges: Ranges, number: number): number {
  return ranges.find(([from, to]) => from <= number && number < to)?.[1] ?? number;
}

export function countOutside(ranges: Ranges, start: number, end: number): number {
  const overlaps = ranges.map(([from, to]) => Math.max(0, Math.min(to, end) - Math.max(from, start)));
  return overlaps.reduce((count, overlap) => count - overlap, Math.max(0, end - start));
}
