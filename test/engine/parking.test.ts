import { expect, it } from "vitest";
import type { Bus } from "../../src/index.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { Line } from "./faulty-broker.ts";
import { keysTogether, Padded, refuse, ticking } from "./parking-rig.ts";
import {
  codes,
  fail,
  forever,
  Keyed,
  lettersOf,
  newBus,
  publishSteps,
  range,
  rig,
  started,
  statusOf,
  tick,
  useRig,
  Versioned,
  wait,
} from "./rig.ts";

useRig();

const groupOf = async (bus: Bus) => (await bus.stats()).groups[0];

it.each(range(Number(process.env.FUZZ_SCALE ?? 1) * 8, 1))(
  "never skips through parks, replays, spills, handovers and crashes (seed %i)",
  async (seed) => {
    let state = seed * 7919;
    const below = (limit: number) => {
      state = (state * 48_271) % 2_147_483_647;
      return state % limit;
    };
    const hasCrashes = seed % 2 === 0;
    // With 256 partitions a window is 128 KiB, and these keys share one.
    const keys = keysTogether("k", 4, 256);
    const log = new MemoryLog();
    const [published, handled] = [0, 0].map(() => new Map(keys.map((key) => [key, 0])));
    const mood = new Map<string, string>();
    const [busy, faults] = [new Set<string>(), [] as string[]];
    const join = async () => {
      const line = new Line(log, { losesLedgerAnswer: () => hasCrashes && below(50) === 0 });
      const bus = newBus({ transport: line, partitions: 256 });
      const retry = { attempts: Infinity, delay: 50, maxDelay: 400 };
      const group = bus.group("g", { retry, breaker: false }).on(Padded, async ({ key, n }, { signal }) => {
        if (busy.has(key)) faults.push(`${key} ${n} overlaps`);
        const last = handled.get(key) as number;
        if (hasCrashes ? n > last + 1 : n !== last + 1) faults.push(`${key} ${n} after ${last}`);
        if (mood.get(key) === "fails") fail();
        if (mood.get(key) === "refuses") refuse();
        busy.add(key);
        const aborted = new Promise((resolve) => signal.addEventListener("abort", resolve));
        await Promise.race([wait(mood.get(key) === "slow" ? 3000 : 1), aborted]);
        busy.delete(key);
        if (signal.aborted && !hasCrashes) faults.push(`${key} ${n} aborted`);
        if (!signal.aborted) handled.set(key, n);
      });
      while (
        !(await ticking(
          bus.start().then(
            () => true,
            () => false,
          ),
        ))
      );
      return { bus, line, group };
    };
    let instances = [await join()];
    const operator = newBus({ transport: new Line(log), partitions: 256 });
    for (const _ of range(40)) {
      for (const key of keys) {
        if (below(4) === 0) mood.set(key, ["fails", "refuses", "slow", "well", "well"][below(5)]);
        for (const _ of range(below(12))) {
          published.set(key, (published.get(key) as number) + 1);
          void operator.publish(Padded, { key, n: published.get(key) as number, pad: "x".repeat(below(20_000)) });
        }
      }
      await tick(below(900));
      if (below(3) === 0) await ticking(operator.deadLetters("g").replay("all"));
      if (below(5) > 0) continue;
      const [leaving] = instances;
      instances = [await join()];
      if (hasCrashes && below(2) === 0) leaving.line.cut();
      else void leaving.bus.stop();
    }
    mood.clear();
    for (let left = 60; left > 0; left--) {
      await ticking(operator.deadLetters("g").replay("all"));
      await tick(2000);
      const { backlog, dead, parked } = await groupOf(operator);
      if (backlog + dead + parked.keys === 0) break;
    }
    expect(faults).toEqual([]);
    expect(handled).toEqual(published);
    expect(await groupOf(operator)).toMatchObject({ backlog: 0, dead: 0, parked: { keys: 0, events: 0 } });
  },
  60_000,
);

it("parks the key of an envelope that is unreadable but for its key", async () => {
  const log = new MemoryLog();
  const seen: number[] = [];
  const bus = await started((bus) => bus.group("g").on(Keyed, ({ n }) => seen.push(n)), {
    transport: new Line(log),
    partitions: 1,
  });
  const body = JSON.stringify({
    specversion: "1.0",
    id: "1",
    type: Keyed.type,
    source: "s",
    partitionkey: "k",
    ttl: "-1",
  });
  await log.append([
    { type: Keyed.type, body, partition: 0, to: undefined, delay: undefined, note: undefined, token: "t" },
  ]);
  await bus.publish(Keyed, { key: "k", n: 2 });
  await tick(100);
  expect([await lettersOf(bus), seen]).toMatchObject([[{ reason: "unreadable", event: { key: "k" }, behind: 1 }], []]);
  await ticking(bus.deadLetters("g").drop("all"));
  await tick(100);
  expect(seen).toEqual([2]);
});

it("lets events expire behind a letter, and gives the others their broker's message", async () => {
  const seen: unknown[] = [];
  const bus = await started((bus) =>
    bus.group("g").on(Keyed, ({ n }, ctx) => (n === 1 ? refuse() : seen.push([n, ctx.lag, ctx.raw]))),
  );
  for (const n of [1, 2, 3]) await bus.publish(Keyed, { key: "k", n }, n === 2 ? { ttl: 1000 } : {});
  await tick(5000);
  await bus.deadLetters("g").drop("all");
  await tick();
  expect(seen).toEqual([[3, 5000, { type: Keyed.type, body: expect.any(Uint8Array) }]]);
  expect(await groupOf(bus)).toMatchObject({ dead: 0, parked: { keys: 0 }, local: { expired: 1 } });
});

it("frees a key whose letter was removed behind its back, and no other", async () => {
  const log = new MemoryLog();
  const seen: string[] = [];
  const bus = await started((bus) => bus.group("g").on(Keyed, ({ key, n }) => (n === 1 ? refuse() : seen.push(key))), {
    transport: new Line(log),
  });
  await publishSteps(bus, ["gone", "kept"], 2);
  await tick(1000);
  const letters = log.deadLetters("g");
  await letters.remove([...letters.scan({})].filter(({ body }) => String(body).includes("gone")));
  await tick(180_000);
  expect([seen, rig.logs]).toEqual([["gone"], [expect.stringMatching(/key "gone" is gone/)]]);
});

it("removes a letter whose instance died before it had parked the key", async () => {
  const log = new MemoryLog();
  const line = new Line(log);
  const seen: number[] = [];
  const add = log.deadLetters("g").add.bind(log.deadLetters("g"));
  log.deadLetters("g").add = (...letter) => add(...letter).then(() => line.cut());
  const first = await started((bus) => bus.group("g").on(Keyed, refuse), { transport: line });
  await ticking(publishSteps(first, ["k"], 1));
  await tick(500);
  expect(log.deadLetters("g").size).toBe(1);
  const second = newBus({ transport: new Line(log) });
  second.group("g").on(Keyed, ({ n }) => seen.push(n));
  await ticking(second.start());
  await tick(10_000);
  expect([seen, await groupOf(second)]).toMatchObject([[1], { dead: 0, backlog: 0 }]);
});

it("runs a replay once, though it is sent twice", async () => {
  const log = new MemoryLog();
  const seen: number[] = [];
  let isBroken = true;
  const line = new Line(log);
  const bus = await started((bus) => bus.group("g").on(Keyed, ({ n }) => (isBroken ? refuse() : seen.push(n))), {
    transport: line,
  });
  await publishSteps(bus, ["k"], 3);
  await tick(100);
  isBroken = false;
  await ticking(bus.deadLetters("g").replay("all"));
  await tick(1000);
  await log.append(line.appends.at(-1) ?? []);
  await bus.publish(Keyed, { key: "k", n: 4 });
  await tick(1000);
  expect(seen).toEqual([1, 2, 3, 4]);
});

it("keeps a replay as a letter, and does not run it, if it comes again after its key's next owner has gone on", async () => {
  const log = new MemoryLog();
  const seen: number[] = [];
  let isBroken = true;
  const line = new Line(log);
  const define = (bus: Bus) => bus.group("g").on(Keyed, ({ n }) => (isBroken ? refuse() : seen.push(n)));
  const first = await started(define, { transport: line });
  await publishSteps(first, ["k"], 3);
  await tick(100);
  isBroken = false;
  await ticking(first.deadLetters("g").replay("all"));
  await tick(1000);
  await ticking(first.stop());
  const second = await started(define, { transport: new Line(log) });
  await log.append(line.appends.at(-1) ?? []);
  await second.publish(Keyed, { key: "k", n: 4 });
  await tick(1000);
  expect(seen).toEqual([1, 2, 3, 4]);
  expect(await lettersOf(second)).toMatchObject([{ reason: "late-replay", parked: false, event: { data: { n: 1 } } }]);
  await ticking(second.deadLetters("g").replay("all"));
  await tick(1000);
  expect(seen).toEqual([1, 2, 3, 4, 1]);
});

it("runs a replay in its place after a crash, though nothing waited behind its letter", async () => {
  const log = new MemoryLog();
  const line = new Line(log);
  const seen: number[] = [];
  let calls = 0;
  const first = await started((bus) => bus.group("g").on(Keyed, () => (++calls === 1 ? refuse() : forever())), {
    transport: line,
  });
  await publishSteps(first, ["k"], 1);
  await tick(100);
  await ticking(first.deadLetters("g").replay("all"));
  await tick(500);
  expect(calls).toBe(2);
  line.cut();
  const second = await started((bus) => bus.group("g").on(Keyed, ({ n }) => seen.push(n)), {
    transport: new Line(log),
  });
  await second.publish(Keyed, { key: "k", n: 2 });
  await tick(10_000);
  expect([seen, await lettersOf(second)]).toEqual([[1, 2], []]);
});

it("finds an event in a key's queue that keeps killing its instance", async () => {
  const log = new MemoryLog();
  const seen = new Set<number>();
  const join = async () => {
    const line = new Line(log);
    const handler = ({ n }) => {
      if (n === 1) refuse();
      if (n !== 3) return seen.add(n);
      line.cut();
      return forever();
    };
    const bus = newBus({ transport: line, partitions: 1 });
    bus.group("g").on(Keyed, handler);
    await ticking(bus.start()).catch(() => {});
    return line;
  };
  let line = await join();
  const operator = newBus({ transport: new Line(log) });
  await publishSteps(operator, ["k"], 5);
  await tick(1000);
  await ticking(operator.deadLetters("g").drop("all"));
  for (let seconds = 0; seconds < 200; seconds += 10) {
    await tick(10_000);
    if (line.isDown) line = await join();
  }
  expect(await lettersOf(operator)).toMatchObject([{ reason: "crashed", event: { data: { n: 3 } }, behind: 2 }]);
  expect([...seen]).toEqual([2]);
});

it("aborts a handler that outlived its partition once it is cut off, before the new owner runs its event", async () => {
  const log = new MemoryLog();
  const line = new Line(log);
  const calls: string[] = [];
  const hang = (_, { signal }) =>
    new Promise((end) => signal.addEventListener("abort", () => end(calls.push("aborted"))));
  const first = await started((bus) => bus.group("g").on(Keyed, hang), { transport: line, partitions: 1 });
  await started((bus) => bus.group("g").on(Keyed, ({ key, n }) => calls.push(`${key} ${n}`)), {
    transport: new Line(log),
  });
  await publishSteps(first, ["slow"], 2);
  await tick(100);
  void first.stop({ timeout: 600_000 });
  await publishSteps(rig.buses[1], ["other"], 1);
  await tick(2000);
  expect(calls).toEqual(["other 1"]);
  await tick(60_000);
  line.cut();
  await tick(8000);
  expect(calls).toEqual(["other 1", "aborted", "slow 1", "slow 2"]);
});

it("leaves a long handler's event on its route when no instance could take over", async () => {
  const bus = await started((bus) => bus.group("g").on(Keyed, () => wait(5000)));
  await publishSteps(bus, ["k"], 1);
  await tick(100);
  await Promise.all([bus.stop(), tick(6000)]);
  expect(await groupOf(newBus())).toMatchObject({ backlog: 0 });
});

it("finds a missing version far back in a key's queue", async () => {
  const seen: number[] = [];
  let isStuck = true;
  const gate = { currentVersion: () => seen.at(-1), firstVersion: 1 };
  const bus = await started((bus) =>
    bus.group("g").on(Versioned, ({ n }) => (isStuck ? refuse() : seen.push(n)), gate),
  );
  for (const n of [1, ...range(1500, 3), 2]) void bus.publish(Versioned, { key: "k", n });
  await tick(100);
  isStuck = false;
  await bus.deadLetters("g").replay("all");
  await tick(2000);
  expect(seen).toEqual(range(1502, 1));
});

it("reports a page that is gone, and goes on with the rest", async () => {
  const log = new MemoryLog();
  const seen: number[] = [];
  const bus = await started((bus) => bus.group("g").on(Keyed, ({ n }) => (n === 1 ? refuse() : seen.push(n))), {
    transport: new Line(log),
  });
  await publishSteps(bus, ["k"], 3);
  await tick(100);
  await log.pageStore.clearPages("g");
  await bus.publish(Keyed, { key: "k", n: 4 });
  await ticking(bus.deadLetters("g").drop("all"));
  await tick(1000);
  expect([seen, codes(), statusOf(bus).waiting]).toEqual([[4], ["HANDLER_FAILED", "RESOURCE_LOST"], 0]);
  expect(await groupOf(bus)).toMatchObject({ backlog: 0 });
});

it("does not put a letter's event behind itself, when a crash loses its ack", async () => {
  const log = new MemoryLog();
  const line = new Line(log);
  const operator = newBus({ transport: new Line(log), partitions: 1 });
  const hooks = { onDeadLetter: () => void setTimeout(() => line.cut(), 50) };
  await started((bus) => bus.group("g").on(Keyed, ({ n }) => n === 2 && refuse()), {
    transport: line,
    partitions: 1,
    hooks,
  });
  await ticking(publishSteps(operator, ["k"], 3));
  await tick(1000);
  const seen = new Set<number>();
  const second = newBus({ transport: new Line(log), partitions: 1 });
  second.group("g").on(Keyed, ({ n }) => seen.add(n));
  await ticking(second.start());
  await tick(20_000);
  expect(await ticking(operator.deadLetters("g").drop("all"))).toBe(1);
  await tick(1000);
  expect([...seen]).toEqual([3]);
});
