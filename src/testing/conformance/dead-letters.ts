import assert from "node:assert/strict";
import { type Bus, defineEvent, PermanentError } from "../../index.ts";
import { sleep } from "../../support/time.ts";
import {
  ascending,
  type Cases,
  Keyed,
  Loose,
  Price,
  publishSteps,
  range,
  type Step,
  until,
  untilDead,
  untilSettled,
} from "./rig.ts";

/** So that one key can have many letters, in a known order. */
const UNPARKED = { parkKeys: false };

/** Group "g" fails every event, and notes each that it is given. */
function failing(seen: number[] = []): (bus: Bus) => unknown {
  return (bus) =>
    bus.group("g", UNPARKED).on(Keyed, ({ n }) => {
      seen.push(n);
      throw new PermanentError(n % 2 ? "odd" : "even");
    });
}

export const deadLetters: Cases = {
  async "spent attempts make a dead letter, and with parkKeys: false the key goes on"(rig) {
    const seen: string[] = [];
    const bus = await rig.consumer(
      "step.*",
      { ...UNPARKED, retry: { attempts: 3, delay: 5 } },
      (step, { type, attempt }) => {
        seen.push(`${type} ${step.n}.${attempt}`);
        if (step.n === 1) throw new RangeError("no\r\nway é");
      },
    );
    await publishSteps(bus, ["k"], 2);
    await untilDead(bus, "g", 1);
    await until(() => seen.length === 4);
    const { id } = await bus.publish(Loose, { key: "", n: 1 });
    await untilDead(bus, "g", 2);
    const tries = (type: string): string[] => range(3, 1).map((attempt) => `${type} 1.${attempt}`);
    assert.deepEqual(seen, [...tries("step.keyed"), "step.keyed 2.1", ...tries("step.loose")]);
    const letters = await bus.deadLetters("g").list();
    assert.deepEqual(
      letters.map(({ event, reason, error, attempts }) => [
        event.key,
        event.data,
        reason,
        error.name,
        error.message,
        attempts,
      ]),
      [
        ["k", { key: "k", n: 1 }, "failed", "RangeError", "no\r\nway é", 3],
        [undefined, { key: "", n: 1 }, "failed", "RangeError", "no\r\nway é", 3],
      ],
    );
    assert.equal(letters[1]?.event.id, id);
    assert.ok(Math.abs(Date.parse(letters[0]?.failedAt ?? "") - Date.now()) < 60_000);
  },

  async "data that fails the schema is a dead letter at once, with its bytes"(rig) {
    const seen: unknown[] = [];
    const bus = await rig.consumer(Price, UNPARKED, (n) => seen.push(n));
    for (const data of ["one", 2]) await bus.publish(defineEvent("price"), data, { key: "k" });
    await until(() => seen.length === 1);
    const [letter, ...others] = await bus.deadLetters("g").list();
    assert.deepEqual([letter?.reason, letter?.attempts, others, seen], ["invalid", 0, [], [2]]);
    assert.equal(JSON.parse(Buffer.from(letter?.body ?? []).toString()).data, "one");
  },

  async "listing pages oldest first and changes nothing; drop takes only what it names"(rig) {
    const bus = await rig.instance((bus) => {
      for (const name of ["g", "other"])
        bus.group(name, UNPARKED).on(Keyed, () => Promise.reject(new PermanentError("no")));
    });
    await publishSteps(bus, ["k"], 25);
    await Promise.all([untilDead(bus, "g", 25), untilDead(bus, "other", 25)]);
    const letters = bus.deadLetters("g");
    const numbers = async (options?: { limit?: number; after?: string }): Promise<number[]> =>
      (await letters.list(options)).map(({ event }) => (event.data as Step).n);
    const page = await letters.list({ limit: 10 });
    for (const _ of range(25)) assert.deepEqual(await numbers({ limit: 10 }), range(10, 1));
    assert.deepEqual(await numbers({ after: page[9]?.id }), range(15, 11));
    const [foreign] = await bus
      .deadLetters("other")
      .list({ limit: 1, after: (await bus.deadLetters("other").list())[23]?.id });
    const ids = [page[3]?.id, page[1]?.id, page[1]?.id, "no-such-id"] as string[];
    assert.equal(await letters.drop(ids), 2);
    assert.deepEqual(await numbers({ limit: 3, after: page[1]?.id }), [3, 5, 6]);
    assert.equal(await letters.drop("all"), 23);
    assert.deepEqual(await numbers(), []);
    assert.equal((foreign?.event.data as Step | undefined)?.n, 25);
    await untilDead(bus, "other", 25);
    await assert.rejects(bus.deadLetters("nobody").list(), { code: "UNKNOWN_GROUP" });
  },

  async "a replay reaches the failing group alone, oldest first, with fresh attempts and no ttl"(rig) {
    const seen: Record<string, string[]> = { failing: [], healthy: [] };
    let broken = true;
    const bus = await rig.instance((bus) => {
      for (const name of Object.keys(seen)) {
        bus.group(name, { ...UNPARKED, retry: { attempts: 2, delay: 1 } }).on(Keyed, ({ n }, ctx) => {
          if (broken && name === "failing") throw new Error("broken");
          seen[name]?.push(`${n}.${ctx.attempt}`);
        });
      }
    });
    const ttl = 4000;
    const publishedAt = performance.now();
    await Promise.all(range(20, 1).map((n) => bus.publish(Keyed, { key: "k", n }, n === 1 ? { ttl } : {})));
    await untilDead(bus, "failing", 20);
    broken = false;
    const [, second] = await bus.deadLetters("failing").list();
    assert.equal(await bus.deadLetters("failing").replay([second?.id as string]), 1);
    await sleep(publishedAt + ttl + 200 - performance.now());
    assert.equal(await rig.bus().deadLetters("failing").replay("all"), 19);
    await until(() => (seen.failing?.length ?? 0) >= 20);
    await Promise.all([untilSettled(bus, "healthy"), untilDead(bus, "failing", 0)]);
    const firstTries = (numbers: number[]): string[] => numbers.map((n) => `${n}.1`);
    assert.deepEqual(seen, { failing: firstTries([2, 1, ...range(18, 3)]), healthy: firstTries(range(20, 1)) });
  },

  async "a replay of all ends even if every event fails again"(rig) {
    const bus = await rig.consumer(Loose, {}, () => Promise.reject(new PermanentError("no")));
    await publishSteps(bus, [""], 300, Loose);
    await untilDead(bus, "g", 300);
    const listed = (await bus.deadLetters("g").list({ limit: 1000 })).map(({ event }) => (event.data as Step).n);
    assert.deepEqual(ascending(listed), range(300, 1));
    assert.equal(await bus.deadLetters("g").replay("all"), 300);
    await until(() => bus.health().groups[0]?.dead === 600);
    await untilDead(bus, "g", 300);
  },

  async "an action takes what is left of its snapshot, and no later letter"(rig) {
    const bus = await rig.instance(failing());
    const [letters, elsewhere] = [bus.deadLetters("g"), rig.bus().deadLetters("g")];
    const none = await letters.snapshot();
    await publishSteps(bus, ["early"], 6);
    await untilDead(bus, "g", 6);
    const [all, odd] = [await letters.snapshot(), await letters.snapshot({ error: "odd" })];
    assert.deepEqual([none.count, all.count, odd.count], [0, 6, 3]);
    assert.equal(await letters.replay((await letters.list({ limit: 2 })).map(({ id }) => id)), 2);
    await publishSteps(bus, ["late"], 3);
    await untilDead(bus, "g", 9);
    assert.equal(await elsewhere.count({ asOf: all.asOf }), 4);
    assert.equal(await elsewhere.drop({ asOf: none.asOf }), 0);
    assert.equal(await elsewhere.replay({ error: "odd", asOf: odd.asOf }), 2);
    await untilDead(bus, "g", 9);
    assert.equal(await elsewhere.drop({ asOf: all.asOf }), 2);
    const left = (await letters.list()).map(({ event }) => `${event.key} ${(event.data as Step).n}`);
    assert.deepEqual(left.sort(), ["early 1", "early 2", "early 3", "early 5", "late 1", "late 2", "late 3"]);
    await assert.rejects(letters.drop({ asOf: "yesterday" }), { code: "INVALID_OPTION" });
  },

  async "replays and drops at once take each letter once between them, though it fails again"(rig) {
    const seen: number[] = [];
    const bus = await rig.instance(failing(seen));
    const other = rig.bus();
    await publishSteps(bus, ["k"], 300);
    await untilDead(other, "g", 300);
    const [here, there] = [bus.deadLetters("g"), other.deadLetters("g")];
    const sum = (counts: number[]): number => counts.reduce((a, b) => a + b);
    assert.equal(sum(await Promise.all([here.replay("all"), here.replay("all"), there.replay("all")])), 300);
    await until(() => seen.length >= 600);
    await Promise.all([untilSettled(bus, "g"), untilDead(bus, "g", 300)]);
    assert.deepEqual(seen.slice(300), range(300, 1));
    const [replayed, dropped] = await Promise.all([here.replay({ error: "odd" }), there.drop("all")]);
    assert.equal(replayed + dropped, 300);
    await until(() => seen.length >= 600 + replayed);
    await Promise.all([untilSettled(bus, "g"), untilDead(bus, "g", replayed)]);
    assert.equal(seen.length, 600 + replayed);
  },
};
