/** A broker may send a group only what it hears. These cases hold whether it does or not. */
import assert from "node:assert/strict";
import { type Bus, defineEvent, type EventDefinition, PermanentError } from "../../index.ts";
import { History } from "./history.ts";
import {
  type Cases,
  Keyed,
  keysNamed,
  publishSteps,
  range,
  type Step,
  statsOf,
  until,
  untilCount,
  untilDead,
  untilSettled,
} from "./rig.ts";

const keyed = (type: string): EventDefinition<Step, Step> => defineEvent<Step>(type, { key: (step) => step.key });

export const hearing: Cases = {
  async "a group that hears little gets it in each key's order, across types and sends, from a backlog and after"(rig) {
    const history = new History();
    const keys = keysNamed(100);
    const [heard, Sent] = [["order", "order.line.added", "user.id:7"].map(keyed), keyed("sent")];
    const unheard = ["orders", "order.line", "user", "unheard"].map(keyed);
    const define = (bus: Bus): void => {
      const handle = (step: unknown): Promise<void> => history.run(step as Step);
      const group = bus.group("g").on("*", handle, { bind: false });
      for (const pattern of ["order", "order.line.*", "user.id:*"]) group.on(pattern, handle);
    };
    const publisher = rig.bus({ partitions: 4 });
    define(publisher);
    await publisher.setup();
    const publishRounds = (first: number, noise: number): Promise<unknown> =>
      Promise.all(
        range(4, first).flatMap((n) =>
          keys.flatMap((key, index) => {
            const event = heard[(n + index) % 4];
            const others = range(noise).map((other) => unheard[(other + index) % 4] as typeof Keyed);
            return [
              event ? publisher.publish(event, { key, n }) : publisher.send("g", Sent, { key, n }),
              ...others.map((type, other) => publisher.publish(type, { key: `${key}.${other}`, n })),
            ];
          }),
        ),
      );
    await publishRounds(1, 15);
    await until(async () => (await statsOf(publisher, "g")).backlog === 400);
    await Promise.all([rig.instance(define), publishRounds(5, 4)]);
    await untilCount(800, () => history.count);
    await publisher.publish(keyed("user.idle"), { key: "k0", n: 0 });
    await publishRounds(9, 1);
    await untilCount(1200, () => history.count);
    await untilSettled(publisher, "g");
    history.assertExact(keys, 12);
    assert.equal(history.steps.size, keys.length);
  },

  async "a group with many bindings gets each of them, and nothing beside them"(rig) {
    const seen: string[] = [];
    const types = range(40).map((n) => (n < 36 ? `many.${n % 3}.${n}` : `lone${n}`));
    const bus = await rig.instance((bus) => {
      const group = bus.group("g").on("*", (_, { type }) => seen.push(type), { bind: false });
      for (const type of types) group.on(type, () => seen.push(type));
    });
    for (const type of ["many.0.other", "many.other", ...types]) await bus.publish(keyed(type), { key: "k", n: 1 });
    await untilCount(40, () => seen.length);
    assert.deepEqual(seen, types);
  },

  async "a running instance follows bindings that others add and remove"(rig) {
    const history = new History();
    const keys = keysNamed(20);
    const handle = (step: unknown): Promise<void> => history.run(step as Step);
    const Unkeyed = defineEvent<number>("added.unkeyed");
    const unkeyed: number[] = [];
    const define = (bus: Bus): unknown =>
      bus
        .group("g")
        .on(Keyed, handle)
        .on("*", handle, { bind: false })
        .on(Unkeyed, (n) => unkeyed.push(n), { bind: false });
    const running = await rig.instance(define, { partitions: 1 });
    const Added = keyed("added.one");
    const publish = (event: typeof Added, n: number): Promise<unknown> =>
      Promise.all(keys.map((key) => running.publish(event, { key, n })));
    for (const n of [1, 3]) {
      // A reader may filter only once it has met much that it does not hear.
      await running.publish(Unkeyed, 0);
      await publishSteps(running, keysNamed(200), 1, Added);
      await publish(Keyed, n);
      await untilCount(n * keys.length, () => history.count);
      const other = rig.bus();
      other.group("g").on("added.*", () => {});
      await other.setup();
      await Promise.all([publish(Added, n + 1), running.publish(Unkeyed, n)]);
      await until(() => unkeyed.includes(n));
      await untilCount((n + 1) * keys.length, () => history.count);
      await running.unbind("g", "added.*");
    }
    assert.deepEqual([history.steps.size, unkeyed], [keys.length, [1, 3]]);
    history.assertExact(keys, 4);
  },

  async "a replay reaches a group that no longer hears its type"(rig) {
    let attempts = 0;
    const bus = await rig.consumer(Keyed, {}, () => {
      if (++attempts === 1) throw new PermanentError("planned");
    });
    await publishSteps(bus, ["k"], 1);
    await untilDead(bus, "g", 1);
    await bus.unbind("g", Keyed);
    assert.equal(await bus.deadLetters("g").replay("all"), 1);
    await untilCount(2, () => attempts);
  },
};
