import { afterEach, expect, it, vi } from "vitest";
import { matcherOf } from "../../src/event/patterns.ts";
import { type Bus, defineEvent, memory } from "../../src/index.ts";
import { interestOf } from "../../src/kit/log/groups/interest.ts";
import type { Interest } from "../../src/port/driver.ts";
import { Keyed, latch, Rig, range, type Step, until } from "../../src/testing/conformance/rig.ts";
import { MemoryRouteLog } from "../../src/transports/memory/consume/partition.ts";

const Added = defineEvent<Step>("added", { key: (step) => step.key });

afterEach(() => vi.restoreAllMocks());

/** Makes `memory()` leave out all that it may. Gives the interest of each reader that is opened. */
function filterReads(beforeOpen: () => unknown = () => {}) {
  const { open } = MemoryRouteLog.prototype;
  const opened: (readonly string[] | undefined)[] = [];
  async function openFiltered(this: MemoryRouteLog, after: number, stop: AbortSignal, interest?: Interest) {
    await beforeOpen();
    const whole = await open.call(this, after, stop);
    const binds = matcherOf(interest?.patterns ?? ["*"]);
    opened.push(interest?.patterns);
    const log = this;
    const reader = {
      passed: after,
      close: whole.close,
      async read(limit: Parameters<typeof whole.read>[0]) {
        await whole.read(limit);
        // As with a query that is on its way, the answer comes whatever `stop` says.
        const entries = [...log.entriesAfter(reader.passed)];
        reader.passed = log.last;
        return entries.filter(({ type, to }) => (to === undefined ? binds(type) : to === interest?.group));
      },
    };
    return reader;
  }
  vi.spyOn(MemoryRouteLog.prototype, "open").mockImplementation(openFiltered);
  return opened;
}

function hearingAll(seen: number[]) {
  const handle = (step: unknown) => seen.push((step as Step).n);
  return (bus: Bus) => bus.group("g").on(Keyed, handle).on("*", handle, { bind: false });
}

it("does not go by a late answer that left out what the group has begun to collect", async () => {
  const late = latch();
  filterReads(() => late.opened);
  await using rig = new Rig(memory());
  const seen: number[] = [];
  const running = await rig.instance(hearingAll(seen), { partitions: 1 });
  await until(() => vi.mocked(MemoryRouteLog.prototype.open).mock.calls.length > 0);
  const next = rig.bus();
  next.group("g").on(Added, () => {});
  await next.setup();
  await next.publish(Added, { key: "k", n: 1 });
  await next.publish(Keyed, { key: "k", n: 2 });
  late.open();
  await until(() => seen.includes(2));
  expect([seen, running.health().problems]).toEqual([[1, 2], []]);
});

it("asks for a type that was unbound until what it collected is read, and no longer", async () => {
  const opened = filterReads();
  await using rig = new Rig(memory());
  const first = rig.bus({ partitions: 1 });
  first.group("g").on(Added, () => {});
  await first.setup();
  await first.publish(Added, { key: "k", n: 1 });
  await first.unbind("g", Added);
  await first.publish(Added, { key: "k", n: 2 });
  const seen: number[] = [];
  await rig.instance(hearingAll(seen));
  await first.publish(Keyed, { key: "k", n: 3 });
  await until(() => seen.includes(3) && opened.length === 2);
  expect(seen).toEqual([1, 3]);
  expect(opened).toEqual([["added", "step.keyed"], ["step.keyed"]]);
});

it("gives a driver a short list of patterns that covers every binding", () => {
  expect(interestOf("g", ["a.b", "a.*", "a.c:*", "a", "a"])?.patterns).toEqual(["a.*", "a"]);
  expect(interestOf("g", ["a", "*"])).toBeUndefined();
  const many = (prefix: string) => range(40).map((n) => `${prefix}${n}`);
  expect(interestOf("g", ["x.y", ...many("x.z:"), ...many("w.")])?.patterns).toEqual(["x.y", "x.z:*", "w.*"]);
  expect(interestOf("g", many("t"))).toBeUndefined();
});
