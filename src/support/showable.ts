/** Well short of where `JSON.stringify` runs out of stack. */
const MAX_DEPTH = 500;

function isDeeperThan(depth: number, value: unknown): boolean {
  if (typeof value !== "object" || value === null || value instanceof Uint8Array) return false;
  return depth === 0 || Object.values(value).some((member) => isDeeperThan(depth - 1, member));
}

/** Other software can write JSON that parses, and is too deep to write again. A notice stands in for that. */
export function showable(value: unknown): unknown {
  return isDeeperThan(MAX_DEPTH, value) ? "(nested too deeply to show)" : value;
}

/** Whether `JSON.stringify` can take it. Whatever `showable` lets through can be wrapped, and still pass. */
export function isWritable(value: unknown): boolean {
  return !isDeeperThan(2 * MAX_DEPTH, value);
}
