import assert from "node:assert/strict";
import { partitionOf } from "../../event/partition.ts";
import { type Bus, defineEvent, type Group } from "../../index.ts";
import { sleep } from "../../support/time.ts";
import { History } from "./history.ts";
import {
  ascending,
  type Cases,
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  range,
  statsOf,
  until,
  untilBalanced,
  untilCount,
  untilDead,
  untilSettled,
} from "./rig.ts";

export const delivery: Cases = {
  async "each group gets every event, with its fields"(rig) {
    const seen: unknown[] = [];
    const bus = await rig.instance(
      (bus) => {
        for (const name of ["a", "b"]) {
          bus.group(name).on(Keyed, (step, { id, type, key, source, metadata, attempt, group, raw }) => {
            seen.push({ step, id, type, key, source, metadata, attempt, group, hasRaw: raw !== undefined });
          });
        }
      },
      { service: "shop" },
    );
    const step = { key: "ключ \u0000\r\n.*> 🔑", n: 1 };
    const { id } = await bus.publish(Keyed, step, { metadata: { user: "é\u0000" } });
    await until(() => seen.length === 2);
    const expected = {
      step,
      id,
      type: "step.keyed",
      key: step.key,
      source: "shop",
      metadata: { user: "é\u0000" },
      attempt: 1,
      hasRaw: true,
    };
    assert.deepEqual(new Set(seen), new Set(["a", "b"].map((group) => ({ ...expected, group }))));
  },

  async "events collect from setup on, and not before"(rig) {
    const seen: number[] = [];
    const define = (bus: Bus): unknown => bus.group("g").on("step.*", (step) => seen.push((step as { n: number }).n));
    const publisher = rig.bus();
    await Promise.all([publisher.publish(Keyed, { key: "k", n: 0 }), publisher.publish(Loose, { key: "k", n: 0 })]);
    const early = rig.bus();
    define(early);
    await early.setup();
    await early.stop();
    await Promise.all([publisher.publish(Keyed, { key: "k", n: 1 }), publisher.publish(Loose, { key: "k", n: 2 })]);
    await publisher.publish(defineEvent("other"), null);
    await until(async () => (await statsOf(publisher, "g")).backlog === 2);
    await rig.instance(define);
    await until(() => seen.length >= 2);
    await untilSettled(publisher, "g");
    assert.deepEqual(seen.sort(), [1, 2]);
  },

  async "patterns match any remainder after a dot or a colon"(rig) {
    const seen: string[] = [];
    const bus = await rig.instance((bus) =>
      bus
        .group("g")
        .on("ticket.*", (_, ctx) => seen.push(`wide ${ctx.type}`))
        .on("ticket.price.*", (_, ctx) => seen.push(`narrow ${ctx.type}`))
        .on("user:*", (_, ctx) => seen.push(`colon ${ctx.type}`))
        .on("END", (_, ctx) => seen.push(ctx.type)),
    );
    const types = [
      "ticket",
      "tickets.x",
      "ticket.a.b",
      "ticket.price.set",
      "user",
      "user:made",
      "users:made",
      "end",
      "END",
    ];
    await Promise.all(types.map((type) => bus.publish(defineEvent(type), null, { key: "k" })));
    await until(() => seen.includes("END"));
    assert.deepEqual(seen, ["wide ticket.a.b", "narrow ticket.price.set", "colon user:made", "END"]);
    assert.deepEqual(rig.errors, []);
  },

  async "names that differ never collide"(rig) {
    const names = ["a.b", "a_b", "a-b", "a:b", "A.b", "a_2eb", "x".repeat(64), "X".repeat(64)];
    const seen: string[] = [];
    const bus = await rig.instance(
      (bus) =>
        names.map((name) => bus.group(name).on(Loose, (step) => seen.push(`${name} ${step.key}`), { bind: false })),
      { partitions: 1 },
    );
    await Promise.all(names.map((name) => bus.send(name, Loose, { key: name, n: 1 })));
    await until(() => seen.length >= names.length);
    assert.deepEqual(seen.sort(), names.map((name) => `${name} ${name}`).sort());
  },

  async "namespaces share nothing"(rig) {
    const seen: string[] = [];
    const buses: Bus[] = [];
    for (const suffix of ["a.b", "a_b", "A.b"]) {
      const define = (bus: Bus): unknown => bus.group("g").on(Keyed, (step) => seen.push(`${suffix} ${step.n}`));
      buses.push(await rig.instance(define, { namespace: rig.namespace + suffix, partitions: 1 }));
    }
    await Promise.all(buses.map((bus, n) => bus.publish(Keyed, { key: "k", n })));
    await until(() => seen.length >= 3);
    assert.deepEqual(seen.sort(), ["A.b 2", "a.b 0", "a_b 1"]);
  },

  async "send reaches one group alone, and an unknown group is an error"(rig) {
    const seen: string[] = [];
    await rig.instance((bus) => {
      bus.group("listener").on(Keyed, (step) => seen.push(`listener ${step.n}`));
      bus.group("private").on(Keyed, (step) => seen.push(`private ${step.n}`), { bind: false });
    });
    const sender = rig.bus();
    await assert.rejects(sender.send("nobody", Keyed, { key: "k", n: 0 }), { code: "UNKNOWN_GROUP" });
    await assert.rejects(sender.send("nobody", Keyed, { key: "k", n: 0 }, { delay: 10 }), { code: "UNKNOWN_GROUP" });
    await Promise.all([
      sender.publish(Keyed, { key: "k", n: 1 }),
      sender.send("private", Keyed, { key: "k", n: 2 }),
      sender.send("listener", Keyed, { key: "k", n: 3 }),
      sender.publish(Keyed, { key: "k", n: 4 }),
    ]);
    await until(() => seen.length >= 4);
    assert.deepEqual(
      seen.toSorted((a, b) => a.charCodeAt(0) - b.charCodeAt(0)),
      ["listener 1", "listener 3", "listener 4", "private 2"],
    );
  },

  async "unkeyed events go to whichever instance is free"(rig) {
    const stuck = latch();
    let taken = 0;
    const done = new Set<number>();
    const busy = await rig.consumer(Loose, { concurrency: 1 }, () => {
      taken++;
      return stuck.opened;
    });
    await busy.publish(Loose, { key: "", n: 0 });
    await until(() => taken === 1);
    await rig.consumer(Loose, { concurrency: 1 }, (step) => done.add(step.n));
    await publishSteps(busy, [""], 40, Loose);
    // A broker that pushes may have given the busy instance a few in advance.
    await untilCount(36, () => done.size);
    stuck.open();
    await until(() => taken + done.size === 41);
  },

  async "events of a type that only a newer instance knows do not clog an older one"(rig) {
    const Newer = defineEvent<number>("newer");
    const seen = { known: 0, newer: [] as number[] };
    const older = (bus: Bus): Group => bus.group("g", { concurrency: 1 }).on(Loose, () => seen.known++);
    const next = rig.bus();
    older(next).on(Newer, (n) => seen.newer.push(n));
    await next.setup();
    await rig.instance(older);
    await Promise.all(range(50).map((n) => next.publish(Newer, n)));
    await publishSteps(next, [""], 5, Loose);
    await until(() => seen.known === 5);
    await next.start();
    await until(() => seen.newer.length >= 50);
    assert.deepEqual(ascending(seen.newer), range(50));
  },

  async "a failed unkeyed event may be retried by another instance"(rig) {
    const done = new Set<number>();
    const retry = { attempts: Infinity, delay: 5, maxDelay: 20 };
    let failures = 0;
    const broken = await rig.consumer(Loose, { retry, breaker: false }, () => {
      failures++;
      throw new Error("broken");
    });
    await publishSteps(broken, [""], 5, Loose);
    await until(() => failures >= 5);
    await rig.consumer(Loose, { retry }, (step) => done.add(step.n));
    await until(() => done.size === 5);
  },

  async "with ordered: false, instances share one key's events"(rig) {
    const gate = latch();
    const running = [0, 0];
    const buses: Bus[] = [];
    for (const index of [0, 1]) {
      const handler = (): Promise<void> => {
        running[index] = (running[index] ?? 0) + 1;
        return gate.opened;
      };
      buses.push(await rig.consumer(Keyed, { ordered: false, concurrency: 3 }, handler));
    }
    await publishSteps(buses[0] as Bus, ["k"], 20);
    await until(
      () => running.join() === "3,3",
      () => running,
    );
    gate.open();
    await untilSettled(buses[0] as Bus, "g");
    assert.equal((running[0] ?? 0) + (running[1] ?? 0), 20);
  },

  async "broadcast gives each running instance its own copy, in order"(rig) {
    const histories = [new History(), new History(), new History()];
    const join = (history: History): Promise<Bus> =>
      rig.instance((bus) => bus.group("cache", { broadcast: true }).on("step.*", (step) => history.run(step as never)));
    const [first] = await Promise.all(histories.slice(0, 2).map(join));
    await publishSteps(first as Bus, keysNamed(5), 10);
    await until(() => histories[0]?.count === 50 && histories[1]?.count === 50);
    const late = await join(histories[2] as History);
    await late.publish(Loose, { key: "late", n: 1 });
    await until(() => histories.map(({ count }) => count).join() === "51,51,1");
    for (const history of histories.slice(0, 2)) history.assertExact(keysNamed(5), 10);
  },

  async "a delayed event comes no sooner than asked, and joins its key's order when due"(rig) {
    const seen: [n: number, elapsed: number][] = [];
    let start = 0;
    const bus = await rig.consumer(Keyed, {}, (step) => seen.push([step.n, performance.now() - start]));
    start = performance.now();
    await Promise.all([
      bus.publish(Keyed, { key: "k", n: 6 }, { delay: 2500 }),
      ...range(4, 2).map((n) => bus.publish(Keyed, { key: "k", n }, { delay: 1000 })),
      bus.publish(Keyed, { key: "k", n: 1 }),
    ]);
    await until(() => seen.length === 6);
    assert.deepEqual(
      seen.map(([n]) => n),
      range(6, 1),
    );
    for (const [n, elapsed] of seen)
      assert.ok(elapsed >= (n === 6 ? 2495 : n > 1 ? 995 : 0), `${n} came at ${elapsed}`);
  },

  async "a delayed event outlives its publisher"(rig) {
    const seen: number[] = [];
    const define = (bus: Bus): unknown => bus.group("g").on(Loose, (step) => seen.push(step.n));
    const publisher = rig.bus();
    define(publisher);
    await publisher.setup();
    await publisher.publish(Loose, { key: "", n: 1 }, { delay: 300 });
    await publisher.stop();
    await rig.instance(define);
    await until(() => seen.length === 1);
  },

  async "an event expires by how long it has been due"(rig) {
    const seen: string[] = [];
    const bus = rig.bus();
    const fallback = (step: unknown, { failure }: { failure: { reason: string } }): unknown =>
      seen.push(`${failure.reason} ${(step as { n: number }).n}`);
    const group = bus.group("g", { fallback }).on(Keyed, (step) => seen.push(`handled ${step.n}`));
    await bus.start();
    await group.pause();
    await bus.publish(Keyed, { key: "k", n: 1 }, { ttl: 100 });
    await bus.publish(Keyed, { key: "k", n: 2 }, { ttl: 60_000 });
    await sleep(400);
    await group.resume();
    await until(() => seen.length === 2);
    await bus.publish(Keyed, { key: "k", n: 3 }, { ttl: 2000, delay: 2500 });
    await until(() => seen.length === 3);
    assert.deepEqual(seen, ["expired 1", "handled 2", "handled 3"]);
  },

  async "a paused instance leaves its events to the others"(rig) {
    const history = new History();
    const counts = [0, 0];
    const buses = [rig.bus(), rig.bus()] as const;
    const groups = buses.map((bus, index) =>
      bus.group("g").on(Keyed, (step) =>
        history.run(step, () => {
          counts[index] = (counts[index] ?? 0) + 1;
        }),
      ),
    );
    await Promise.all(buses.map((bus) => bus.start()));
    await groups[0]?.pause();
    assert.equal(buses[0].health().ok, false);
    await publishSteps(buses[0], keysNamed(40), 2);
    await until(() => history.count === 80);
    assert.deepEqual(counts, [0, 80]);
    await groups[0]?.resume();
    await untilBalanced(buses);
    assert.equal(buses[0].health().ok, true);
    history.assertExact(keysNamed(40), 2);
  },

  async "a handler can pause and resume its own group, and other keys go on before it ends"(rig) {
    const history = new History();
    const resumed = latch();
    const mayEnd = latch();
    const bus = rig.bus();
    const group = bus.group("g").on(Keyed, (step) =>
      history.run(step, async () => {
        if (step.key !== "limited" || step.n > 1) return;
        await group.pause({ timeout: 50 });
        await group.resume();
        resumed.open();
        await mayEnd.opened;
      }),
    );
    await bus.start();
    await publishSteps(bus, ["limited"], 3);
    await resumed.opened;
    const others = keysNamed(20).filter((key) => partitionOf(key, 16) !== partitionOf("limited", 16));
    await publishSteps(bus, others, 3);
    await until(() => others.every((key) => history.steps.get(key)?.length === 3));
    mayEnd.open();
    await untilSettled(bus, "g");
    history.assertExact(["limited", ...others], 3);
    await untilBalanced([bus]);
    assert.deepEqual(bus.health().problems, []);
  },

  async "a bus is healthy once it has deleted one of its own groups"(rig) {
    const bus = await rig.instance((bus) => ["g", "old"].map((name) => bus.group(name).on(Keyed, () => {})));
    await bus.deleteGroup("old");
    assert.deepEqual(bus.health().problems, []);
  },

  async "the largest event arrives whole, and fits as a dead letter"(rig) {
    const Big = defineEvent<string>("big");
    const data = "é".repeat(499_800);
    const bus = await rig.consumer(Big, { retry: { attempts: 2, delay: 1 } }, (text) => {
      throw new Error(text === data ? `whole ${"🔥".repeat(100_000)}` : "cut");
    });
    await assert.rejects(bus.publish(Big, `${data}${"é".repeat(200)}`), { code: "EVENT_TOO_LARGE" });
    await bus.publish(Big, data);
    await untilDead(bus, "g", 1);
    const [letter] = await bus.deadLetters("g").list();
    assert.ok(letter?.event.data === data);
    assert.match(letter.error.message, /^whole/);
  },
};
