import type { SagaKey } from "../index.ts";
import { describe, printable } from "../support/describe.ts";
import { type GlobalOptions, withStore } from "./connect.ts";
import { Failure } from "./failure.ts";
import { printResult } from "./terminal.ts";
import { table, toSeconds } from "./text.ts";

export function sagaLines({ state, timers }: SagaKey): string[] {
  const lines = JSON.stringify(state, null, 2)?.split("\n").map(printable) ?? ["No state."];
  const rows = timers.map(({ name, dueAt }) => [name, toSeconds(dueAt)]);
  return [...lines, "", ...(rows.length > 0 ? table(["TIMER", "DUE AT"], rows) : ["No timers."])];
}

export function saga(name: string, key: string, options: GlobalOptions): Promise<void> {
  return withStore(options, async (bus) => {
    const found = await bus.inspect(name, key);
    if (!found) throw new Failure("NOT_FOUND", `Saga "${name}" has no state or timer for key ${describe(key)}.`);
    await printResult(options, found, ...sagaLines(found));
  });
}

export function schedules(options: GlobalOptions): Promise<void> {
  return withStore(options, async (bus) => {
    const schedules = await bus.schedules();
    const rows = schedules.map(({ name, cron, timezone, last = "-", next }) => [
      name,
      cron,
      timezone,
      toSeconds(last),
      toSeconds(next),
    ]);
    const lines = rows.length > 0 ? table(["SCHEDULE", "CRON", "TIME ZONE", "LAST", "NEXT"], rows) : ["No schedules."];
    await printResult(options, { schedules }, ...lines);
  });
}
