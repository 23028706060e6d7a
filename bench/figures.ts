export const format = (value: number) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export const perSecond = (count: number, ms: number) => (count / ms) * 1000;

export function median(values: readonly number[]) {
  return values.toSorted((a, b) => a - b)[values.length >> 1];
}

export async function timed(work: () => Promise<unknown>) {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

/** The most that this process has had resident, in MiB. */
export const peakMemory = () => process.resourceUsage().maxRSS / 1024;

/** The processor time of this process while it waits, in percent of a core. */
export async function idleLoad() {
  const sleep = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));
  // V8 shrinks its heap in the first seconds of idleness, which is not the library's doing.
  await sleep(10_000);
  const before = process.cpuUsage();
  const ms = await timed(() => sleep(10_000));
  const { user, system } = process.cpuUsage(before);
  return (user + system) / 10 / ms;
}

export function markdownTable(head: readonly string[], rows: readonly (readonly string[])[]) {
  const widths = head.map((_, column) => Math.max(3, ...[head, ...rows].map((row) => row[column].length)));
  const line = (row: readonly string[]) => `| ${row.map((cell, column) => cell.padEnd(widths[column])).join(" | ")} |`;
  return [head, widths.map((width) => "-".repeat(width)), ...rows].map(line).join("\n");
}
