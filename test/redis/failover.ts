import { Cluster } from "ioredis";
import { expect, it } from "vitest";
import { type Bus, PermanentError } from "../../src/index.ts";
import { History } from "../../src/testing/conformance/history.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  Rig,
  type Step,
  until,
  untilParked,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { redis } from "../../src/transports/redis/index.ts";
import { expectNoSkips, nameOf, steadily } from "../scenarios/stage.ts";
import { freePort } from "../support/programs.ts";
import { driverAt, eventOf } from "../support/redis-broker.ts";
import { RedisServer, SentinelGroup } from "../support/redis-server.ts";

/** A master and a replica, which `split` leaves behind as a master of its own. */
async function launchPair() {
  const master = await RedisServer.launch();
  const replica = await RedisServer.launch([`replicaof 127.0.0.1 ${master.port}`]);
  await until(async () => (await master.call("INFO", "replication")).includes("state=online"));
  return {
    master,
    replica,
    url: `${master.url},127.0.0.1:${replica.port}`,
    async split() {
      await master.call("SET", "mark", 1);
      await until(() => replica.call("GET", "mark"));
      await replica.call("REPLICAOF", "NO", "ONE");
    },
    [Symbol.asyncDispose]: () => master.dispose().then(() => replica.dispose()),
  };
}

async function expectOrderThrough(rig: Rig, fault: () => Promise<unknown>) {
  const history = new History();
  const bus = await rig.consumer(Keyed, {}, (step) => history.run(step));
  const published: Promise<unknown>[] = [];
  const finish = steadily(10, (n) => published.push(bus.publish(Keyed, { key: "k", n })));
  await until(() => history.count >= 10);
  await fault();
  const goal = published.length + 10;
  await until(
    () => history.steps.get("k")?.includes(goal),
    () => rig.errors,
  );
  const count = await finish();
  await Promise.all(published);
  await until(() => history.steps.get("k")?.includes(count));
  expectNoSkips(history.steps.get("k"), count);
}

export function failoverCases() {
  it("skips no later event after a failover that loses writes, though the old master's clock was ahead", async () => {
    await using pair = await launchPair();
    await using rig = new Rig(redis(pair.url));
    const kinds = { ordered: {}, unordered: { ordered: false }, broadcast: { broadcast: true } };
    const heard = new Set<string>();
    const bus = await rig.instance((bus) => {
      for (const [name, options] of Object.entries(kinds))
        bus.group(name, options).on("step.*", (step, { type }) => heard.add(`${name} ${type} ${nameOf(step as Step)}`));
    });
    const expectRound = async (round: number) => {
      const keys = keysNamed(20).map((key) => `${round}${key}`);
      await Promise.all([Keyed, Loose].map((event) => publishSteps(bus, keys, 1, event)));
      await until(
        () => heard.size === round * 120,
        () => [round, heard.size],
      );
      for (const name of ["ordered", "unordered"]) await untilSettled(bus, name);
    };
    await expectRound(1);
    await pair.split();
    await pair.master.call("HINCRBY", `lanebus:{${rig.namespace}}:meta`, "last", 30 * 60e6);
    await expectRound(2);
    await pair.master.stop("kill");
    await expectRound(3);
  });

  it("runs an event again whose dead letter a failover has lost, and those that waited behind it", async () => {
    await using pair = await launchPair();
    await using rig = new Rig(redis(pair.url));
    const [gate, heard] = [latch(), [] as number[]];
    let isBroken = true;
    const bus = await rig.consumer(Keyed, {}, async ({ n }) => {
      await gate.opened;
      if (isBroken) throw new PermanentError("No");
      heard.push(n);
    });
    await publishSteps(bus, ["k"], 3);
    await pair.split();
    gate.open();
    await untilParked(bus, "g", { keys: 1, events: 2 });
    isBroken = false;
    await pair.master.stop("kill");
    await bus.publish(Keyed, { key: "k", n: 4 });
    await until(
      () => heard.includes(4),
      () => [heard, rig.errors],
    );
    expect(heard).toEqual([1, 2, 3, 4]);
  });

  it("confirms an event only once the replicas have it, and stores it once", async () => {
    await using pair = await launchPair();
    await using rig = new Rig(redis(`${pair.master.url}?replicas=1`));
    const bus = rig.bus();
    await bus.publish(Loose, { key: "k", n: 1 });
    pair.replica.signal("SIGSTOP");
    let isConfirmed = false;
    const published = bus.publish(Loose, { key: "k", n: 2 }).then(() => (isConfirmed = true));
    await until(async () => /cmdstat_wait:calls=[4-9]/.test(await pair.master.call("INFO", "commandstats")));
    expect(isConfirmed).toBe(false);
    pair.replica.signal("SIGCONT");
    await published;
    expect(await pair.replica.call("XLEN", `lanebus:{${rig.namespace}}:route:0`)).toBe(2);
  });

  it("retries events while no replica answers, without holding up its connection", async () => {
    await using server = await RedisServer.launch();
    await using rig = new Rig(redis(server.url));
    const attempts: number[] = [];
    const define = (bus: Bus) =>
      bus.group("g", { retry: { delay: 1 } }).on(Loose, (_, { attempt }) => {
        if (attempts.push(attempt) === 1) throw new Error("No");
      });
    await rig.instance(define, { transport: redis(`${server.url}?replicas=1`) });
    const bus = rig.bus();
    await bus.publish(Loose, { key: "k", n: 1 });
    await until(() => attempts.length >= 2);
    await untilSettled(bus, "g");
    expect(attempts).toEqual([1, 2]);
    expect(await server.call("INFO", "commandstats")).not.toContain("cmdstat_wait");
  });

  it("never sends a key's earlier events again without its later ones, after a failover", async () => {
    await using pair = await launchPair();
    const driver = await driverAt(`${pair.url}?replicas=2`, "n");
    await using _ = { [Symbol.asyncDispose]: driver.close };
    const send = (...bodies: string[]) => expect(driver.append(bodies.map(eventOf))).rejects.toThrow("Fewer than 2");
    await send("1", "2");
    await send("1", "2", "3");
    await pair.split();
    await pair.master.stop("kill");
    await until(() => driver.stateStore.era === 2);
    await send("1", "2", "3");
    const entries = await pair.replica.call<[string, string[]][]>("XRANGE", "lanebus:{n}:route:0", "-", "+");
    expect(entries.map(([, fields]) => fields[3])).toEqual(["1", "2", "3"]);
  });

  it("follows a failover by Sentinel", async () => {
    await using group = await SentinelGroup.launch({ replicas: 1, sentinels: 1, downAfter: 1000 });
    await using rig = new Rig(redis(`${group.url}&replicas=1`));
    await expectOrderThrough(rig, async () => {
      const old = await group.master();
      await old.stop("kill");
      await until(async () => (await group.master()) !== old);
      await old.start();
      await old.call("REPLICAOF", "127.0.0.1", (await group.master()).port);
    });
  });

  it("finds its node in a cluster, reads a stream on another, and follows its slot", async ({ onTestFinished }) => {
    const ports = [await freePort(), await freePort()];
    const launch = (port: number) => RedisServer.launch(["cluster-enabled yes", `cluster-port ${port}`]);
    await using seed = await launch(ports[0]);
    await using home = await launch(ports[1]);
    const slotOf = (key: string) => seed.call<number>("CLUSTER", "KEYSLOT", key);
    await using rig = new Rig(redis(seed.url));
    const stream = (await slotOf("a")) === (await slotOf(rig.namespace)) ? "b" : "a";
    const [slot, streamSlot] = [await slotOf(rig.namespace), await slotOf(stream)];
    await seed.call("CLUSTER", "ADDSLOTS", streamSlot);
    await home.call("CLUSTER", "ADDSLOTSRANGE", 0, streamSlot - 1, streamSlot + 1, 16_383);
    await seed.call("CLUSTER", "MEET", "127.0.0.1", home.port, ports[1]);
    for (const node of [seed, home]) await until(async () => (await node.call("CLUSTER", "INFO")).includes("state:ok"));

    const client = new Cluster([{ host: "127.0.0.1", port: seed.port }], { lazyConnect: true });
    onTestFinished(() => client.disconnect());
    await seed.call("XADD", stream, "*", "n", "1");
    const heard: unknown[] = [];
    const define = (bus: Bus) =>
      bus.group("outside", { external: stream, from: "beginning" }).on("*", (data) => heard.push(data));
    await rig.instance(define, { transport: redis({ client }) });
    await until(() => heard.length > 0);
    expect(heard).toEqual([{ n: "1" }]);
    client.disconnect();

    await expectOrderThrough(rig, async () => {
      const [from, to] = await Promise.all([home, seed].map((node) => node.call("CLUSTER", "MYID")));
      const driver = await driverAt(seed.url, rig.namespace);
      await using _ = { [Symbol.asyncDispose]: driver.close };
      await driver.append([eventOf("before")]);
      await seed.call("CLUSTER", "SETSLOT", slot, "IMPORTING", from);
      await home.call("CLUSTER", "SETSLOT", slot, "MIGRATING", to);
      // Each batch needs a key that is here, and then one that is not.
      for (const second of [{ partition: 99 }, { delay: 1 }])
        await expect(driver.append([eventOf("1"), { ...eventOf("2"), ...second }])).rejects.toThrow("cannot be used");
      expect(await home.call("XLEN", `lanebus:{${rig.namespace}}:route:0`)).toBe(1);
      const keys = () => home.call<string[]>("CLUSTER", "GETKEYSINSLOT", slot, 1);
      for (let [key] = await keys(); key; [key] = await keys())
        await home.call("MIGRATE", "127.0.0.1", seed.port, key, 0, 5000);
      for (const node of [seed, home]) await node.call("CLUSTER", "SETSLOT", slot, "NODE", to);
    });
    expect(await home.call("DBSIZE")).toBe(0);
  });
}
