import assert from "node:assert/strict";
import { isDeepStrictEqual } from "node:util";
import {
  type Bus,
  type BusEvent,
  defineEvent,
  type InstanceReport,
  type KeyInGroup,
  PermanentError,
} from "../../index.ts";
import {
  type Cases,
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  type Rig,
  range,
  type Step,
  statsOf,
  until,
  untilBalanced,
  untilDead,
  Versioned,
} from "./rig.ts";

async function reportsOf(bus: Bus): Promise<InstanceReport[]> {
  return (await bus.stats()).groups[0]?.reports ?? [];
}

async function collect(events: AsyncIterable<BusEvent>, into: BusEvent[]): Promise<void> {
  for await (const event of events) into.push(event);
}

/** Group "g" fails on everything, and has 300 dead letters: 100 for each of two keys, and 100 with none. */
async function withDeadLetters(rig: Rig): Promise<Bus> {
  const bus = await rig.consumer("step.*", { parkKeys: false }, (step) =>
    Promise.reject(new PermanentError(step.n % 4 ? "no" : "Out of stock")),
  );
  await Promise.all([publishSteps(bus, ["a", "b"], 100), publishSteps(bus, [""], 100, Loose)]);
  await untilDead(bus, "g", 300);
  return bus;
}

export const operations: Cases = {
  async "with createNamespace: false, a namespace that is not there is refused, and stays absent"(rig) {
    const tool = (): Bus => rig.bus({ createNamespace: false });
    const refused = { code: "UNKNOWN_NAMESPACE", message: new RegExp(rig.namespace) };
    await assert.rejects(tool().stats(), refused);
    await assert.rejects(tool().publish(Loose, { key: "", n: 1 }), refused);
    await assert.rejects(tool().tail(), refused);
    await rig.instance((bus) => bus.group("g").on(Loose, () => {}), { partitions: 3 });
    assert.equal((await statsOf(tool(), "g")).instances, 1);
  },

  async "a tail sees each later event of its pattern, in its key's order, and takes none from a group"(rig) {
    const handled: Step[] = [];
    const bus = await rig.consumer("step.*", {}, (step) => handled.push(step));
    await bus.publish(Keyed, { key: "earlier", n: 1 });
    const seen: BusEvent[] = [];
    const stop = new AbortController();
    const tailing = collect(await rig.bus({ createNamespace: false }).tail("step.*", { signal: stop.signal }), seen);
    await bus.publish(defineEvent("other"), 1);
    await bus.send("g", Keyed, { key: "k0", n: 0 });
    await Promise.all([publishSteps(bus, keysNamed(20), 10), publishSteps(bus, [""], 5, Loose)]);
    await until(() => seen.length >= 205 && handled.length === 207);
    stop.abort();
    await tailing;
    assert.equal(seen.length, 205);
    for (const key of keysNamed(20)) {
      const numbers = seen.filter((event) => event.key === key).map(({ data }) => (data as Step).n);
      assert.deepEqual(numbers, range(10, 1));
    }
    assert.deepEqual(
      (await bus.stats()).groups.map(({ name, instances }) => [name, instances]),
      [["g", 1]],
    );
  },

  async "a tail ends on break and when the bus stops, and one that is not read holds up nobody"(rig) {
    const bus = rig.bus();
    const [unread, broken, followed] = await Promise.all([bus.tail(), bus.tail(), bus.tail("never")]);
    const following = collect(followed, []);
    await publishSteps(bus, keysNamed(50), 10);
    for await (const _ of broken) break;
    assert.equal((await broken.next()).done, true);
    assert.equal((await unread.next()).value.type, Keyed.type);
    await bus.stop();
    await following;
  },

  async "stats has a report from each live instance, until it leaves"(rig) {
    const start = (service: string): Promise<Bus> =>
      rig.instance((bus) => bus.group("g").on(Keyed, () => {}), { service });
    const buses = [await start("first"), await start("second")] as const;
    await untilBalanced(buses);
    const tool = rig.bus({ createNamespace: false });
    await publishSteps(tool, keysNamed(40), 2);
    let reports: InstanceReport[] = [];
    await until(
      async () => {
        reports = await reportsOf(tool);
        const handled = reports.reduce((sum, report) => sum + report.handled, 0);
        return handled === 80 && reports.every(({ partitions }) => partitions.length === 8);
      },
      () => reports,
    );
    assert.deepEqual(reports.map(({ service, pid, breaker, stuck }) => [service, pid, breaker, stuck]).sort(), [
      ["first", process.pid, "closed", []],
      ["second", process.pid, "closed", []],
    ]);
    assert.equal(new Set(reports.flatMap(({ partitions }) => partitions)).size, 16);
    await buses[0].stop();
    await until(async () => (await reportsOf(tool)).map(({ service }) => service).join() === "second");
  },

  async "a report names the keys that are retrying or waiting for a version, and why"(rig) {
    const bus = await rig.instance((bus) =>
      bus
        .group("g", { retry: { delay: 3_600_000 } })
        .on(Keyed, () => Promise.reject(new Error("postgres://app:secret@db is down")))
        .on(Versioned, () => {}, { currentVersion: () => 4, firstVersion: 1, gapTimeout: 3_600_000 }),
    );
    await publishSteps(bus, ["failing"], 3);
    for (const n of [8, 7]) await bus.publish(Versioned, { key: "early", n });
    const tool = rig.bus({ createNamespace: false });
    const stuck = async (key: string) => (await reportsOf(tool))[0]?.stuck.find((each) => each.key === key);
    await until(async () => (await stuck("failing"))?.behind === 2 && (await stuck("early"))?.version === 7);
    const [failing, early] = [await stuck("failing"), await stuck("early")];
    assert.deepEqual(
      [failing?.state, failing?.attempts, failing?.error],
      ["retrying", 1, "postgres://app:***@db is down"],
    );
    assert.ok(Date.parse(failing?.nextTry ?? "") - Date.parse(failing?.since ?? "") >= 3_000_000);
    assert.deepEqual([early?.state, early?.missingVersion, early?.behind], ["waiting-for-version", 5, 1]);
  },

  async "a key is found whether it runs, retries, is parked or waits in the backlog"(rig) {
    const release = latch();
    const handle = async ({ key }: Step): Promise<void> => {
      if (key === "running") return release.opened;
      if (key === "retrying") throw new Error("down");
      if (key.startsWith("parked")) throw new PermanentError("no");
    };
    const bus = await rig.instance((bus) => bus.group("g", { retry: { delay: 3_600_000 } }).on(Keyed, handle), {
      partitions: 2,
    });
    await publishSteps(bus, ["running", "retrying", 'parked "é"', "done"], 3);
    await publishSteps(bus, ["parked"], 1);
    const tool = rig.bus({ createNamespace: false });
    const expectKey = async (key: string, wanted: unknown[]): Promise<KeyInGroup> => {
      let found: KeyInGroup | undefined;
      const isAsWanted = async (): Promise<boolean> => {
        [found] = await tool.findKey(key);
        return isDeepStrictEqual([found?.state, found?.waiting, found?.dead], wanted);
      };
      await until(isAsWanted, () => found);
      return found as KeyInGroup;
    };
    assert.equal((await expectKey("running", ["running", 2, 0])).instance?.pid, process.pid);
    assert.equal((await expectKey("retrying", ["retrying", 2, 0])).stuck?.error, "down");
    assert.equal((await expectKey('parked "é"', ["parked", 2, 1])).letters[0]?.behind, 2);
    await expectKey("parked", ["parked", 0, 1]);
    await expectKey("done", ["idle", 0, 0]);
    release.open();
    await bus.stop();
    await publishSteps(tool, ["late", "later"], 4);
    // Not every broker lets a backlog be read.
    const [late] = await tool.findKey("late");
    assert.deepEqual([late?.state, late?.waiting], late?.isComplete ? ["waiting", 4] : ["idle", 0]);
  },

  async "dead letters are found by id, type, key and error, and looking changes nothing"(rig) {
    const letters = (await withDeadLetters(rig)).deadLetters("g");
    const all = await letters.list({ limit: 1000 });
    assert.deepEqual(await letters.get(all[280]?.id as string), all[280]);
    assert.equal(await letters.get("no-such-id"), undefined);
    const filters = [{}, { type: "step.*" }, { type: Loose.type }, { key: "b" }, { key: "b", error: "OF STOCK" }];
    const counts: number[] = [];
    for (const filter of filters) counts.push(await letters.count(filter));
    assert.deepEqual(counts, [300, 300, 100, 100, 25]);
    const page = await letters.list({ key: "a", error: "stock", limit: 20 });
    const rest = await letters.list({ key: "a", error: "stock", after: page.at(-1)?.id });
    assert.deepEqual(
      [page.length, ...[...page, ...rest].map(({ event }) => (event.data as Step).n / 4)],
      [20, ...range(25, 1)],
    );
    assert.deepEqual(await letters.list({ limit: 1000 }), all);
  },

  async "a filter drops or replays only what it matches, and ends even if every event fails again"(rig) {
    const bus = await withDeadLetters(rig);
    const letters = bus.deadLetters("g");
    await assert.rejects(letters.drop({ key: undefined }), { code: "INVALID_OPTION" });
    assert.equal(await letters.drop("all", { signal: AbortSignal.abort() }), 0);
    assert.equal(await letters.drop({ type: Loose.type, error: "stock" }), 25);
    const progress: number[] = [];
    assert.equal(await letters.replay({ type: Keyed.type }, { onProgress: (done) => progress.push(done) }), 200);
    assert.equal(progress.at(-1), 200);
    await until(async () => bus.health().groups[0]?.dead === 500 && (await letters.count()) === 275);
    const types = (await letters.list({ limit: 76 })).map(({ event }) => event.type);
    assert.deepEqual(types, [...range(75).map(() => Loose.type), Keyed.type]);
  },
};
