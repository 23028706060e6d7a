import { type GlobalOptions, withBus } from "./connect.ts";
import { Failure } from "./failure.ts";
import { confirm, printResult } from "./terminal.ts";
import { parseAge, UNITS } from "./text.ts";

function parseRetention(text: string): number {
  const ms = text === "forever" ? Infinity : parseAge(text);
  if (ms !== undefined) return ms;
  throw new Failure("USAGE", "Give the age as a whole number with d, h, m, s or ms, such as 30d, or as forever.");
}

function describeAge(ms: number): string {
  if (ms === Infinity) return "for ever";
  const [unit, size] = UNITS.find(([, size]) => ms >= size && ms % size === 0) ?? ["ms", 1];
  return `for ${ms / size}${unit}`;
}

export function retention(age: string | undefined, options: GlobalOptions): Promise<void> {
  const requested = age === undefined ? undefined : parseRetention(age);
  const keeps = (ms: number): string => `Namespace "${options.namespace}" keeps settled events ${describeAge(ms)}.`;
  return withBus(options, async (bus) => {
    const current = await bus.retention();
    const next = requested ?? current;
    if (next < current) {
      await confirm(options, () => `${keeps(current)} Keeping them ${describeAge(next)} deletes the older ones.`);
    }
    if (requested !== undefined) await bus.setRetention(requested);
    await printResult(options, { retention: next === Infinity ? "forever" : next }, keeps(next));
  });
}
