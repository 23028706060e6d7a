import { expect, it } from "vitest";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { Line } from "./faulty-broker.ts";
import { keysTogether, Padded, refuse, ticking } from "./parking-rig.ts";
import { fail, Keyed, range, started, statusOf, tick, useRig, wait } from "./rig.ts";

useRig();

const [GOOD] = keysTogether("good", 1);
const pad = (bytes: number) => "x".repeat(bytes);

it.each([
  [1100, 0],
  [25, 100_000],
])("reads past %i events of a failing key while the only handler's breaker is open", async (count, size) => {
  const ran: string[] = [];
  const bus = await started((bus) => bus.group("g").on(Padded, ({ key }) => (key === GOOD ? ran.push(key) : fail())));
  const bad = keysTogether("bad", 12);
  for (const key of bad) await bus.publish(Padded, { key, n: 1 });
  await tick(40_000);
  expect(statusOf(bus).breaker).toBe("open");
  await Promise.all(range(count, 2).map((n) => bus.publish(Padded, { key: bad[0], n, pad: pad(size) })));
  await bus.publish(Padded, { key: GOOD, n: 1 });
  await tick(3000);
  expect(ran).toEqual([GOOD]);
});

it("runs a freed key while the other freed keys, whose events are large, fail again", async () => {
  let mood: "refuses" | "fails" | "well" = "refuses";
  const seen: string[] = [];
  const bus = await started((bus) =>
    bus.group("g").on(Padded, ({ key, n }) => {
      if (mood === "refuses") refuse();
      if (mood === "fails" && key !== GOOD) fail();
      seen.push(`${key} ${n}`);
    }),
  );
  const bad = keysTogether("bad", 12);
  await Promise.all(bad.map((key) => bus.publish(Padded, { key, n: 1, pad: pad(900_000) })));
  await tick(1000);
  for (const n of [1, 2]) await bus.publish(Padded, { key: GOOD, n });
  await tick(1000);
  mood = "fails";
  await ticking(bus.deadLetters("g").replay("all"));
  await tick(3000);
  expect(seen).toEqual([`${GOOD} 1`, `${GOOD} 2`]);
  await tick(120_000);
  expect(statusOf(bus)).toMatchObject({ breaker: "open", dead: 13 });
  mood = "well";
  await tick(3000);
  expect(seen.slice(2).sort()).toEqual(bad.map((key) => `${key} 1`).sort());
});

it("keeps the attempts and the delays of failing keys that have left memory, and reports them", async () => {
  const [good, ...bad] = keysTogether("k", 4, 256);
  const calls = new Map<string, number[]>();
  const retry = { attempts: 3, delay: () => 20_000 };
  const bus = await started(
    (bus) =>
      bus.group("g", { retry }).on(Padded, ({ key }, { attempt }) => {
        calls.set(key, [...(calls.get(key) ?? []), attempt]);
        if (key !== good) fail();
      }),
    { partitions: 256 },
  );
  for (const key of bad) await bus.publish(Padded, { key, n: 1, pad: pad(400_000) });
  await bus.publish(Padded, { key: good, n: 1 });
  await bus.publish(Padded, { key: good, n: 2, pad: pad(400_000) });
  await tick(19_000);
  expect([good, ...bad].map((key) => calls.get(key))).toEqual([[1, 1], [1], [1], [1]]);
  await tick(10_000);
  expect(statusOf(bus).waiting).toBe(3);
  expect((await bus.stats()).groups[0]?.reports).toMatchObject([{ stuckCount: 3 }]);
  await tick(30_000);
  expect(bad.map((key) => calls.get(key))).toEqual(bad.map(() => [1, 2, 3]));
  expect((await bus.stats()).groups[0]?.parked.keys).toBe(3);
});

it("ends a batch's wait once its events fill a window", async () => {
  const ran: string[] = [];
  const bus = await started((bus) =>
    bus
      .group("g")
      .onBatch(Padded, () => {}, { size: 100, wait: 60_000 })
      .on(Keyed, ({ key }) => ran.push(key)),
  );
  const [key] = keysTogether("batched", 1);
  await Promise.all(range(70, 1).map((n) => bus.publish(Padded, { key, n, pad: pad(100_000) })));
  await bus.publish(Keyed, { key: GOOD, n: 1 });
  await tick(3000);
  expect(ran).toEqual([GOOD]);
});

it("fails health() while a letter that the broker refuses keeps a partition full", async () => {
  const log = new MemoryLog();
  const letters = log.deadLetters("g");
  const { add } = letters;
  letters.add = async () => fail("refused");
  const ran: string[] = [];
  const bus = await started((bus) => bus.group("g").on(Keyed, ({ key }) => (key === GOOD ? ran.push(key) : refuse())), {
    transport: new Line(log),
  });
  const [key] = keysTogether("bad", 1);
  await ticking(Promise.all(range(1100, 1).map((n) => bus.publish(Keyed, { key, n }))));
  await ticking(bus.publish(Keyed, { key: GOOD, n: 1 }));
  await tick(5000);
  expect(bus.health().problems).toEqual([expect.stringContaining("cannot be made dead letters")]);
  letters.add = add;
  await tick(3000);
  expect([ran, bus.health().ok]).toEqual([[GOOD], true]);
});

it("reads each page of a slow key about once", async () => {
  const log = new MemoryLog();
  const { pageStore } = log;
  const getPage = pageStore.getPage.bind(pageStore);
  let [bytesRead, done] = [0, 0];
  pageStore.getPage = async (name) => {
    const text = await getPage(name);
    bytesRead += text?.length ?? 0;
    return text;
  };
  const handle = () => wait(600).then(() => done++);
  const bus = await started((bus) => bus.group("g").on(Padded, handle), { transport: new Line(log) });
  await ticking(Promise.all(range(120, 1).map((n) => bus.publish(Padded, { key: "k", n, pad: pad(60_000) }))));
  await tick(80_000);
  expect(done).toBe(120);
  expect(bytesRead / (120 * 60_000)).toBeGreaterThan(1);
  expect(bytesRead / (120 * 60_000)).toBeLessThan(3);
});
