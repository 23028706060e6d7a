import { afterAll, beforeAll, expect, it } from "vitest";
import { range } from "../../src/testing/conformance/rig.ts";
import { NatsLog } from "../../src/transports/nats/driver.ts";
import { resolveOptions } from "../../src/transports/nats/options.ts";
import { appendMix, driverOn, Follower, ROOMY } from "../scenarios/filtering.ts";
import { withClient } from "../support/nats-broker.ts";
import { NatsServer, natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";

const PARTITIONS = 16;

describeWith("nats-server", natsServerPath, "readers with an interest, on NATS", () => {
  let server: NatsServer;
  let filtersLive: boolean;
  beforeAll(async () => {
    server = await NatsServer.launch();
    const { version } = await server.monitor<{ version: string }>("varz");
    filtersLive = version.localeCompare("2.11.3", "en", { numeric: true }) >= 0;
  });
  afterAll(() => server.dispose());

  async function backlog(count: number, every: number) {
    const { driver, namespace } = await driverOn((settings) => NatsLog.open(resolveOptions(server.url), settings));
    const heard = await appendMix(driver, count, PARTITIONS, every);
    const followers = await Promise.all(range(PARTITIONS).map((partition) => Follower.open(driver, partition)));
    const stream = `LANEBUS_EVENTS_${namespace}`;
    const consumers = () => withClient(server.url, (jsm) => jsm.consumers.list(stream).next());
    /** A partition's own reader starts unfiltered. */
    const heardBy = async (partition: number) => {
      const [follower, wanted] = [followers[partition] as Follower, new Set(heard[partition])];
      const bodies = await follower.readUntil(({ bodies }) => bodies.includes(heard[partition]?.at(-1) as string));
      return bodies.filter((body) => wanted.has(body));
    };
    return { driver, heard, followers, stream, consumers, heardBy };
  }

  it("share a consumer for each pattern through a backlog, and then go on by themselves", async () => {
    const { driver, heard, followers, consumers, heardBy } = await backlog(6000, 21);
    expect(await consumers()).toHaveLength(3);
    const limit = { events: 5, bytes: 60 };
    const read = followers.map((follower, partition) => follower.read(heard[partition]?.length as number, limit));
    expect(await Promise.all(read)).toEqual(heard);

    for (const [partition, bodies] of (await appendMix(driver, 500, PARTITIONS, 3)).entries())
      heard[partition]?.push(...bodies);
    expect(await Promise.all(range(PARTITIONS).map(heardBy))).toEqual(heard);
  });

  it("do not wait for one that has stopped reading, and that one loses nothing", async () => {
    const { heard, followers, heardBy } = await backlog(35_000, 5);
    for (const partition of range(PARTITIONS)) expect(await heardBy(partition)).toEqual(heard[partition]);
    const wentAlone = followers.filter(({ bodies }, partition) => bodies.length !== heard[partition]?.length);
    expect(wentAlone.length).toBeGreaterThan(0);
  });

  it("go on by themselves if a shared consumer is deleted", async () => {
    const { heard, stream, consumers, heardBy } = await backlog(6000, 21);
    const shared = (await consumers()).find(({ config }) => config.filter_subject?.endsWith(".one"));
    await withClient(server.url, (jsm) => jsm.consumers.delete(stream, shared?.name as string));
    expect(await Promise.all(range(PARTITIONS).map(heardBy))).toEqual(heard);
  });

  /** One partition's reader, once it has met enough that it does not hear. */
  async function filtering() {
    const { driver, namespace } = await driverOn((settings) => NatsLog.open(resolveOptions(server.url), settings));
    const stream = `LANEBUS_EVENTS_${namespace}`;
    const follower = await Follower.open(driver, 0);
    /** Gives what it is sent of more events, and those that are of interest. The last one is. */
    const follow = async (count: number, every: number, limit = ROOMY) => {
      const [heard = []] = await appendMix(driver, count, 1, every);
      follower.bodies.length = 0;
      return { heard, sent: await follower.readUntil(({ bodies }) => bodies.at(-1) === heard.at(-1), limit) };
    };
    // One at a time, so that no pull is left waiting.
    await follow(100, 100, { ...ROOMY, events: 1 });
    return { driver, stream, follower, follow };
  }

  it("have the server filter while that pays, and lose nothing as they change over", async ({ skip }) => {
    skip(!filtersLive);
    const { follow } = await filtering();
    const sparse = await follow(200, 20);
    expect(sparse.sent).toEqual(sparse.heard);
    const dense = await follow(2000, 2);
    expect(dense.sent.length).toBeGreaterThan(dense.heard.length);
    expect(dense.sent.filter((body) => dense.heard.includes(body))).toEqual(dense.heard);
  });

  it("notice that the last event of interest went missing, and do not pass it", async ({ skip }) => {
    skip(!filtersLive);
    const { driver, stream, follower } = await filtering();
    const before = follower.position;
    await appendMix(driver, 10, 1, 7);
    await withClient(server.url, async (jsm) => {
      const reader = (await jsm.consumers.list(stream).next()).find(({ config }) => config.filter_subjects);
      // Taken by someone else, it is as lost to the follower as if the network had dropped it.
      expect(await (await jsm.jetstream().consumers.get(stream, reader?.name)).next()).not.toBeNull();
    });
    await expect(follower.readUntil(({ position }) => position > before)).rejects.toThrow(/went missing/);
  });
});
