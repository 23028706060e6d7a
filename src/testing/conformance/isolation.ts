import assert from "node:assert/strict";
import { type Bus, defineEvent, type GroupOptions } from "../../index.ts";
import { sleep } from "../../support/time.ts";
import {
  type Cases,
  Keyed,
  keysNamed,
  latch,
  publishSteps,
  type Rig,
  range,
  type Step,
  until,
  untilBalanced,
  untilSettled,
} from "./rig.ts";

const Padded = defineEvent<Step & { pad: string }>("padded", { key: ({ key }) => key });
/** Three times what is promised, since a test machine may be busy. */
const SLACK = 3;

interface Jam {
  readonly count: number;
  readonly size?: number;
  readonly how: "fails" | "hangs";
  readonly options?: GroupOptions;
}

/** Key "stuck" has more than a window on the one partition, and another key's event comes behind all that. */
async function passesJam(rig: Rig, { count, size = 0, how, options }: Jam): Promise<void> {
  const unstuck = latch();
  const seen: number[] = [];
  let isStuck = true;
  let passed = false;
  const handle = async ({ key, n }: Step): Promise<void> => {
    if (key !== "stuck") passed = true;
    else if (isStuck && how === "fails") throw new Error("not yet");
    else seen.push(await unstuck.opened.then(() => n));
  };
  const retry = { attempts: Infinity, delay: 20, maxDelay: 200 };
  const bus = await rig.instance((bus) => bus.group("g", { retry, ...options }).on(Padded, handle), { partitions: 1 });
  const publish = (key: string, n: number): Promise<unknown> => bus.publish(Padded, { key, n, pad: "x".repeat(size) });
  await Promise.all(range(count, 1).map((n) => publish("stuck", n)));
  await publish("other", 1);
  const publishedAt = performance.now();
  await until(() => passed);
  assert.ok(performance.now() - publishedAt < SLACK * 3000);
  assert.deepEqual([seen, bus.health().problems], [[], []]);
  isStuck = false;
  unstuck.open();
  for (const n of range(20, count + 1)) await publish("stuck", n);
  await until(() => seen.length >= count + 20);
  assert.deepEqual(seen, range(count + 20, 1));
  await untilSettled(bus, "g");
}

/** On each partition, one key's first event runs until `finish` is called, while `handOver` moves partitions. */
async function passesLongHandlers(
  rig: Rig,
  handOver: (first: Bus, join: () => Promise<Bus>) => Promise<void>,
): Promise<void> {
  const slow = keysNamed(64);
  const finish = latch();
  const log = new Map<string, string[]>(slow.map((key) => [key, []]));
  const healthy = new Set<string>();
  const join = (): Promise<Bus> =>
    rig.consumer(Keyed, { concurrency: 128, retry: { delay: 1 } }, async ({ key, n }, ctx) => {
      if (!log.has(key)) return void healthy.add(key);
      log.get(key)?.push(`start ${n}.${ctx.attempt}`);
      await finish.opened;
      log.get(key)?.push(ctx.signal.aborted ? "aborted" : `end ${n}`);
      if (n === 1 && ctx.attempt === 1 && key.endsWith("7")) throw new Error("again");
    });
  const publisher = rig.bus();
  const first = await join();
  await publishSteps(publisher, slow, 2);
  await until(() => first.health().groups[0]?.running === slow.length);
  let isHandedOver = false;
  const handing = handOver(first, join).finally(() => {
    isHandedOver = true;
  });
  for (let isLast = false, round = 0; !isLast; round++) {
    isLast = isHandedOver;
    await publishSteps(
      publisher,
      range(64, 64 * round).map((index) => `healthy${index}`),
      1,
    );
    const publishedAt = performance.now();
    await until(() => healthy.size === 64 * (round + 1));
    assert.ok(performance.now() - publishedAt < SLACK * 2000);
    await Promise.race([handing, sleep(100)]);
  }
  for (const key of slow) assert.deepEqual(log.get(key), ["start 1.1"]);
  finish.open();
  await until(() => slow.every((key) => log.get(key)?.includes("end 2")));
  for (const key of slow) {
    const retried = key.endsWith("7") ? ["start 1.2", "end 1"] : [];
    assert.deepEqual(log.get(key), ["start 1.1", "end 1", ...retried, "start 2.1", "end 2"]);
  }
  await untilSettled(publisher, "g");
}

export const isolation: Cases = {
  "a failing key with more than a window of events holds up no other, and catches up in order": (rig) =>
    passesJam(rig, { count: 4400, how: "fails" }),

  "a slow key with more than a window of bytes holds up no other, and catches up in order": (rig) =>
    passesJam(rig, { count: 70, size: 500_000, how: "hangs" }),

  "a failing key holds up no other in a broadcast group": (rig) =>
    passesJam(rig, { count: 4400, how: "fails", options: { broadcast: true } }),

  "an instance that joins gets its partitions without waiting for long handlers": (rig) =>
    passesLongHandlers(rig, async (first, join) => untilBalanced([first, await join()])),

  "an instance that stops hands its partitions on while its long handlers finish": (rig) =>
    passesLongHandlers(rig, async (first, join) => {
      await join();
      void first.stop({ timeout: 60_000 });
    }),
};
