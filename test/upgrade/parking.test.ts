import { setTimeout as sleep } from "node:timers/promises";
import { expect, it, onTestFinished, vi } from "vitest";
import * as lanebus from "../../src/index.ts";
import { Keyed, range, until, untilDead, untilSettled } from "../../src/testing/conformance/rig.ts";
import { fromUrl } from "../../src/url.ts";
import { NatsServer, natsServerPath } from "../support/nats-server.ts";
import { PostgresServer, postgresPath } from "../support/postgres-server.ts";
import { RabbitServer, rabbitServerPath } from "../support/rabbitmq-server.ts";
import { describeWith } from "../support/requires.ts";
import { describeRelease, urlOf } from "./released.ts";

type Version = typeof lanebus & { fromUrl: typeof fromUrl };

/** Each is named for what is done with its letter: by which version, and while which one owns the partition. */
const PARKED = [
  "new replays under old",
  "new drops under old",
  "old replays under old",
  "old drops under old",
  "old replays under new",
  "old drops under new",
  "new replays under new",
];
const KEYS = [...PARKED, "failed under old", "healthy"];

/** A key whose letter has gone with no word to it is freed by two checks, which are a minute apart. */
vi.mock(import("../../src/support/time.ts"), async (original) => {
  const time = await original();
  return { ...time, afterUnref: (ms: number, action: () => void) => time.afterUnref(ms >= 60_000 ? 1000 : ms, action) };
});

async function rollWithLetters(folder: string, url: string) {
  const current: Version = { ...lanebus, fromUrl };
  const released: Version = { ...(await import(`${folder}/src/index.ts`)), ...(await import(`${folder}/src/url.ts`)) };
  const errors: lanebus.LanebusError[] = [];
  const busOf = (version: Version) => {
    const hooks = { onError: (error: lanebus.LanebusError) => errors.push(error) };
    const transport = version.fromUrl(url);
    const bus = version.createBus({ transport, partitions: 2, hooks });
    onTestFinished(() => bus.stop());
    return bus;
  };
  const handled = new Map(KEYS.map((key) => [key, [] as number[]]));
  const of = (key: string) => handled.get(key) as number[];
  /** For each key, the event that fails. */
  const broken = new Map<string, number>();
  let running: lanebus.Bus | undefined;
  const rollTo = async (version: Version) => {
    const next = busOf(version);
    next.group("g").on(Keyed.type, (data) => {
      const { key, n } = data as lanebus.DataOf<typeof Keyed>;
      if (broken.get(key) === n) throw new version.PermanentError("planned failure");
      of(key).push(n);
    });
    await next.start();
    await running?.stop();
    running = next;
    await until(() => next.health().groups[0]?.partitions.length === 2);
  };
  const operator = busOf(current);
  const [newLetters, oldLetters] = [operator.deadLetters("g"), busOf(released).deadLetters("g")];
  const parked = async () => (await operator.stats()).groups[0]?.parked;

  await rollTo(released);
  let published = 0;
  let isPublishing = true;
  const publishing = (async () => {
    for (; isPublishing; await sleep(50)) {
      const n = ++published;
      await Promise.all(KEYS.map((key) => operator.publish(Keyed, { key, n })));
    }
  })();
  onTestFinished(() => {
    isPublishing = false;
    return publishing;
  });
  const untilGoesOn = (key: string) => {
    const next = published + 1;
    return until(
      () => of(key).includes(next),
      () => [key, next, errors],
    );
  };

  const early = published + 1;
  broken.set("failed under old", early);
  await untilDead(operator, "g", 1);
  await rollTo(current);
  await untilGoesOn("failed under old");
  expect(await newLetters.list()).toMatchObject([{ parked: false, behind: 0 }]);
  expect(await parked()).toEqual({ keys: 0, events: 0 });

  const failing = published + 1;
  for (const key of PARKED) broken.set(key, failing);
  await until(async () => (await newLetters.list()).filter(({ behind }) => behind >= 3).length === PARKED.length);
  for (const key of PARKED) expect(of(key), key).toEqual(range(failing - 1, 1));
  broken.clear();
  expect(await newLetters.replay({ key: "failed under old" })).toBe(1);
  await until(() => of("failed under old").includes(early));

  // The release knows no parking, so it runs a parked key's new events. Those that wait are left as they are.
  await rollTo(released);
  await untilGoesOn("new replays under new");
  expect(await oldLetters.count()).toBe(PARKED.length);
  expect(await newLetters.replay({ key: "new replays under old" })).toBe(1);
  expect(await newLetters.drop({ key: "new drops under old" })).toBe(1);
  expect(await oldLetters.replay({ key: "old replays under old" })).toBe(1);
  expect(await oldLetters.drop({ key: "old drops under old" })).toBe(1);
  await until(() => ["new replays under old", "old replays under old"].every((key) => of(key).includes(failing)));
  await untilGoesOn("new drops under old");

  await rollTo(current);
  expect(await oldLetters.replay({ key: "old replays under new" })).toBe(1);
  expect(await oldLetters.drop({ key: "old drops under new" })).toBe(1);
  expect(await newLetters.replay({ key: "new replays under new" })).toBe(1);
  await until(async () => (await parked())?.keys === 0, parked);
  for (const key of PARKED) await untilGoesOn(key);

  // With no key parked, a rollback leaves nothing behind.
  await rollTo(released);
  await untilGoesOn("healthy");
  isPublishing = false;
  await publishing;
  await until(() => KEYS.every((key) => of(key).includes(published)));
  await untilSettled(operator, "g");
  const all = range(published, 1);
  for (const key of KEYS) {
    const sorted = of(key).toSorted((a, b) => a - b);
    expect(sorted, key).toEqual(key.includes("drops") ? all.filter((n) => n !== failing) : all);
  }
  expect(of("healthy")).toEqual(all);
  // The release cannot read the notice of a drop.
  expect(await newLetters.list()).toMatchObject([{ reason: "unreadable", event: { type: "lanebus.dropped" } }]);
  expect(await parked()).toEqual({ keys: 0, events: 0 });
  expect(errors.filter(({ message }) => !message.includes("planned failure"))).toMatchObject([{ code: "UNREADABLE" }]);
}

describeRelease("rolls and rollbacks under traffic, with dead letters", (released) => {
  const title = "lose no event of a parked key, whichever version owns it or frees it";

  describeWith("nats-server", natsServerPath, "on NATS", () => {
    it(title, async () => rollWithLetters(released(), await urlOf(NatsServer.launch())));
  });

  describeWith("rabbitmq-server", rabbitServerPath, "on RabbitMQ", () => {
    it(title, async () => rollWithLetters(released(), await urlOf(RabbitServer.launch())));
  });

  describeWith("postgres", postgresPath, "on PostgreSQL", () => {
    it(title, async () => rollWithLetters(released(), await urlOf(PostgresServer.launch())));
  });
});
