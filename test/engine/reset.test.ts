import { describe, expect, it, vi } from "vitest";
import { type Bus, type Context, PermanentError } from "../../src/index.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { Line } from "./faulty-broker.ts";
import {
  codes,
  fail,
  forever,
  Keyed,
  Loose,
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

const BEGINNING = { from: "beginning" } as const;

/** Lets the time pass that the call needs. */
async function within<T>(ms: number, call: Promise<T>) {
  const ended = vi.fn();
  call.then(ended, ended);
  await tick(ms);
  expect(ended).toHaveBeenCalled();
  return call;
}

function recording(seen: number[], work?: (n: number, ctx: Context) => unknown) {
  return (bus: Bus) =>
    bus.group("g").on("step.*", async (data, ctx) => {
      const { n } = data as { n: number };
      await work?.(n, ctx);
      seen.push(n);
    });
}

describe("a reset", () => {
  it("waits out the lease of an instance that is cut off, which then joins at the new position", async () => {
    const log = new MemoryLog();
    const line = new Line(log);
    const [early, late]: [number[], number[]] = [[], []];
    const cutOff = await started(recording(early), { transport: line, partitions: 1 });
    const other = await started(recording(late), { transport: new Line(log) });
    await publishSteps(other, ["a"], 3);
    await tick(500);
    line.cut();
    const reset = other.resetGroup("g", BEGINNING);
    await tick(4000);
    expect([late, other.health().problems]).toEqual([[], [expect.stringContaining("is being reset")]]);
    await within(6000, reset);
    expect([early, late]).toEqual([range(3, 1), range(3, 1)]);

    line.mend();
    await tick(3000);
    await within(1000, other.stop());
    await cutOff.publish(Keyed, { key: "a", n: 4 });
    await tick(2000);
    expect([early, cutOff.health().ok]).toEqual([range(4, 1), true]);
    expect(codes()).not.toContain("RESOURCE_LOST");
  });

  it.each([true, false])(
    "happens whole or not at all, at whichever write its caller dies (running: %s)",
    async (isRunning) => {
      const outcomes = new Set<string>();
      for (let writes = 1, hasEnded = false; !hasEnded; writes++) {
        const log = new MemoryLog();
        const seen: number[] = [];
        let bus = await started(recording(seen), { transport: new Line(log), partitions: 1 });
        await publishSteps(bus, ["a"], 2);
        await bus.publish(Loose, { key: "a", n: 0 });
        await tick(500);
        if (!isRunning) await within(1000, bus.stop());
        let left = writes;
        const line: Line = new Line(log, { losesLedgerAnswer: () => --left === 0 && (line.cut() ?? true) });
        const caller = newBus({ transport: line, createNamespace: false });
        await within(
          10_000,
          caller.resetGroup("g", BEGINNING).catch(() => {}),
        );
        hasEnded = !line.isDown;
        if (!isRunning) {
          bus = newBus({ transport: new Line(log) });
          recording(seen)(bus);
          await within(10_000, bus.start());
        }
        await bus.publish(Keyed, { key: "a", n: 3 });
        await tick(5000);
        outcomes.add(`${seen.filter(Boolean)} and ${seen.filter((n) => n === 0).length} unkeyed`);
        expect(bus.health().problems).toEqual([]);
        await within(3000, Promise.all([bus.stop(), caller.stop()]));
      }
      expect([...outcomes]).toEqual(["1,2,3 and 1 unkeyed", "1,2,1,2,3 and 2 unkeyed"]);
    },
  );

  it("aborts a handler that is still running after 20 s, and goes on without one that never ends", async () => {
    const seen: number[] = [];
    let signal: AbortSignal | undefined;
    const hang = (n: number, ctx: Context) => {
      if (n > 1) return;
      signal = ctx.signal;
      return forever();
    };
    const bus = await started(recording(seen, hang));
    await publishSteps(bus, ["a"], 2);
    await tick();
    const reset = bus.resetGroup("g", { from: "now" });
    await tick(19_000);
    expect([signal?.aborted, statusOf(bus)?.state]).toEqual([false, "paused"]);
    await tick(2000);
    expect(signal?.reason).toMatchObject({ code: "OWNERSHIP_LOST" });
    expect(await within(31_000, reset)).toMatchObject({ skip: 2 });
    await bus.publish(Keyed, { key: "a", n: 3 });
    await tick();
    expect(seen).toEqual([3]);
  });

  it("to now does not repeat what was handled while the instances stopped", async () => {
    const log = new MemoryLog();
    const seen: number[] = [];
    // With no signals, it learns of the reset only at its next heartbeat.
    log.stateStore.signal = () => {};
    const bus = await started(recording(seen), { transport: new Line(log), partitions: 1 });
    const reset = bus.resetGroup("g", { from: "now" });
    await tick();
    await bus.publish(Keyed, { key: "a", n: 1 });
    await within(5000, reset);
    await bus.publish(Keyed, { key: "a", n: 2 });
    await tick(3000);
    expect(seen).toEqual([1, 2]);
  });

  it("leaves a paused group paused, and gives it the history of a type that it has only just bound", async () => {
    const first = await started((bus) => bus.group("g").on(Loose, () => {}));
    await publishSteps(first, ["a"], 2);
    await within(0, first.stop());
    const seen: number[] = [];
    const bus = newBus();
    const group = recording(seen)(bus);
    await bus.start();
    await group.pause();
    expect(await within(0, bus.resetGroup(group, BEGINNING))).toMatchObject({ repeat: 2 });
    expect(seen).toEqual([]);
    await group.resume();
    await tick();
    expect(seen).toEqual([1, 2]);
  });

  it("to a later time counts the events in key queues as skipped", async () => {
    const bus = await started(recording([], () => Promise.reject(new PermanentError("no"))));
    await publishSteps(bus, ["a"], 4);
    await tick(1000);
    expect(await bus.resetGroup("g", { from: new Date(), dryRun: true })).toMatchObject({ repeat: 0, skip: 3 });
  });

  it("keeps an event that was sent with a delay", async () => {
    const seen: number[] = [];
    const bus = await started(recording(seen));
    await bus.send("g", Keyed, { key: "a", n: 1 }, { delay: 1000 });
    expect(await within(0, bus.resetGroup("g", { from: "now" }))).toMatchObject({ skip: 0 });
    await tick(1000);
    expect(seen).toEqual([1]);
  });

  it("twice at once leaves the group reading in order", async () => {
    const seen: number[] = [];
    const bus = await started(recording(seen, () => wait(10)));
    await publishSteps(bus, ["a"], 3);
    await tick(100);
    await within(1000, Promise.all([bus.resetGroup("g", BEGINNING), newBus().resetGroup("g", BEGINNING)]));
    expect(seen.join("")).toMatch(/^123(1|12|123)?123$/);
    expect(bus.health().ok).toBe(true);
  });

  it("parks a key again whose event still fails, and only the new letter holds it", async () => {
    const bus = await started(recording([], (n) => n === 1 && Promise.reject(new PermanentError("no"))));
    await publishSteps(bus, ["a"], 3);
    await tick();
    await within(100, bus.resetGroup("g", BEGINNING));
    const letters = (await lettersOf(bus)).map(({ parked, behind }) => [parked, behind]);
    expect(letters.toSorted()).toEqual([
      [false, 0],
      [true, 2],
    ]);
  });

  it.each([
    ["with no key", Loose, [1], []],
    ["that parked its key", Keyed, [], ["late-replay"]],
  ])("to a time loses no replay %s that the group has yet to read", async (_, event, handled, reasons) => {
    const seen: number[] = [];
    const work = vi.fn().mockRejectedValueOnce(new PermanentError("no"));
    const bus = newBus();
    const group = recording(seen, work)(bus);
    await bus.start();
    await bus.publish(event, { key: "a", n: 1 });
    await tick(5000);
    await group.pause();
    const from = new Date(Date.now() - 1000);
    await within(0, bus.deadLetters("g").replay("all"));
    expect(await within(0, bus.resetGroup("g", { from }))).toMatchObject({ repeat: 0, skip: 0 });
    await group.resume();
    await tick(1000);
    expect([seen, (await lettersOf(bus)).map(({ reason }) => reason)]).toEqual([handled, reasons]);
  });

  it.each([true, false])("counts the backlog of an unbound type as skipped (read: %s)", async (isRead) => {
    const first = newBus({ partitions: 1 });
    first
      .group("g")
      .on(Keyed, () => {})
      .on(Versioned, () => {});
    await first.setup();
    await publishSteps(first, ["a"], 3, Versioned);
    await publishSteps(first, ["b"], 2);
    await within(0, first.unbind("g", Versioned));
    if (isRead) await started((bus) => bus.group("g").on(Keyed, () => {}));
    await tick(500);
    expect(await within(0, first.resetGroup("g", BEGINNING))).toMatchObject({ repeat: isRead ? 2 : 0, skip: 3 });
  });

  it("leaves the version gate to judge by what the user has stored", async () => {
    const stored = new Map<string, number>();
    const seen: number[] = [];
    const gate = { currentVersion: (key: string) => stored.get(key), firstVersion: 1 };
    const bus = newBus();
    const group = bus.group("g").on(Versioned, ({ key, n }) => seen.push(n) && stored.set(key, n), gate);
    await bus.start();
    await publishSteps(bus, ["a"], 2, Versioned);
    await tick();
    await within(0, bus.resetGroup("g", BEGINNING));
    expect([seen, statusOf(bus)?.duplicates]).toEqual([[1, 2], 2]);

    await group.pause();
    stored.clear();
    await within(0, bus.resetGroup("g", BEGINNING));
    await group.resume();
    await tick();
    expect(seen).toEqual([1, 2, 1, 2]);

    await group.pause();
    await bus.publish(Versioned, { key: "a", n: 3 });
    await within(0, bus.resetGroup("g", { from: "now" }));
    await group.resume();
    await bus.publish(Versioned, { key: "a", n: 4 });
    await tick(61_000);
    expect(await lettersOf(bus)).toMatchObject([{ reason: "version-gap" }]);
  });

  it.each([undefined, {}, { from: "start" }, { from: 0 }, { from: new Date("x") }, { from: new Date(8e15) }])(
    "refuses the options %o",
    async (options) => {
      const bus = await started(recording([]));
      await expect(bus.resetGroup("g", options as never)).rejects.toMatchObject({ code: "INVALID_OPTION" });
    },
  );
});

describe("the age of a backlog", () => {
  const ageOf = async (bus: Bus) => (await bus.stats()).groups[0]?.age;

  it("is that of the oldest event that the group hears, with no instance running", async () => {
    const bus = newBus({ partitions: 1 });
    bus.group("g").on(Keyed, () => {});
    await bus.setup();
    await bus.publish(Versioned, { key: "a", n: 1 });
    await tick(1000);
    expect(await ageOf(bus)).toBe(0);
    await bus.publish(Keyed, { key: "a", n: 1 });
    await tick(2000);
    await bus.publish(Keyed, { key: "b", n: 1 });
    expect(await ageOf(bus)).toBe(2000);
  });

  it("still counts a failing key once its events have moved to its queue", async () => {
    const bus = await started((each) => each.group("g", { breaker: false }).on(Keyed, () => fail()));
    await publishSteps(bus, ["a"], 1500);
    await tick(10_000);
    await bus.publish(Keyed, { key: "a", n: 1501 });
    await tick(10_000);
    expect((await bus.stats()).groups[0]).toMatchObject({ backlog: 1501, age: 20_000 });
  });

  it("counts an event with no key while it waits on the broker for its retry, and no longer", async () => {
    const handle = ({ n }, { attempt }: Context) => (n === 2 ? forever() : attempt < 3 && fail());
    const bus = await started((each) => each.group("g", { retry: { delay: () => 8000 } }).on(Loose, handle));
    await bus.publish(Loose, { key: "", n: 1 });
    await tick(5000);
    expect(await ageOf(bus)).toBe(5000);
    await bus.publish(Loose, { key: "", n: 2 });
    await tick(5000);
    expect(await ageOf(bus)).toBe(10_000);
    await tick(10_000);
    expect(await ageOf(bus)).toBe(15_000);
  });
});

it("an instance beyond the partitions says once that it is idle, stays healthy, and takes over", async () => {
  const first = await started(recording([]), { partitions: 1 });
  const spare = await started(recording([]));
  await tick(120_000);
  expect([statusOf(first)?.idle, statusOf(spare)?.idle, spare.health().ok]).toEqual([false, true, true]);
  expect((await first.stats()).groups[0]?.reports.map(({ idle }) => idle)).toEqual([false, true]);
  expect(rig.logs).toEqual([expect.stringContaining(`This instance of group "g" is idle`)]);
  await within(0, first.stop());
  expect([statusOf(first)?.idle, statusOf(spare)?.idle]).toEqual([false, false]);
});
