import { expect, it, onTestFinished, vi } from "vitest";
import { latch } from "../../src/testing/conformance/rig.ts";
import type { Database } from "../../src/transports/postgres/client/database.ts";
import { Watch } from "../../src/transports/postgres/client/watch.ts";

it("a first listener that comes during a pulse does not wait for the next", async () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const statements: unknown[] = [];
  const client = {
    query: async (statement: unknown) => statements.push(statement) && { rows: [["1", "news"]] },
    escapeIdentifier: String,
    on() {},
    once() {},
  };
  const answer = latch();
  let pulses = 0;
  const database = {
    up() {},
    async control() {
      await database.beforeControl(client as never, pulses === 0);
      if (++pulses === 2) await answer.opened;
      return [["clock", "0"]];
    },
  } as unknown as Database;
  const watch = new Watch(database, { listen: true, pollInterval: 500 } as never);
  onTestFinished(() => watch.close());
  await watch.start();
  await vi.advanceTimersToNextTimerAsync();
  expect(pulses).toBe(2);
  watch.listen("1", () => {});
  answer.open();
  await vi.advanceTimersByTimeAsync(0);
  expect(statements).toContain("LISTEN news");
});
