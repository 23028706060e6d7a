import { expect } from "vitest";
import { type Bus, type LanebusError, PermanentError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { History } from "../../src/testing/conformance/history.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  publishSteps,
  range,
  type Step,
  statsOf,
  until,
  untilBalanced,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { nats } from "../../src/transports/nats/index.ts";
import { Bulky, expectNoSkips, nameOf, type Stage, steadily } from "../scenarios/stage.ts";
import { untilSent, withClient } from "../support/nats-broker.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { onOwnServer } from "./own-server.ts";

async function stateOf({ broker, namespace }: Stage, kind = "EVENTS") {
  return (await withClient(broker.url, (jsm) => jsm.streams.info(`LANEBUS_${kind}_${namespace}`))).state;
}

async function fill(bus: Bus) {
  for (let size = 50_000; ; ) {
    const refusal = await bus.publish(Bulky, "x".repeat(size)).then(
      () => undefined,
      (error: LanebusError) => error,
    );
    if (refusal && size === 0) return refusal;
    if (refusal) size = Math.floor(size / 8);
  }
}

function fillForeignStream({ broker }: Stage) {
  return withClient(broker.url, async (jsm) => {
    await jsm.streams.add({ name: "FOREIGN", subjects: ["foreign"] });
    const write = () => jsm.jetstream().publish("foreign", new Uint8Array(50_000));
    await until(() =>
      write().then(
        () => false,
        () => true,
      ),
    );
  });
}

describeWith("nats-server", natsServerPath, "storage on NATS", () => {
  for (const ordered of [true, false]) {
    onOwnServer(`retention spares what is unacked or unread (ordered: ${ordered})`, {}, async (stage) => {
      const leader = stage.bus({ retention: 0 });
      await leader.start();
      const victim = await stage.worker({ group: { ordered }, quirks: { k: "hang", loose: "hang" } });
      await publishSteps(leader, keysNamed(20), 1);
      await leader.publish(Keyed, { key: "k", n: 1 });
      await leader.publish(Loose, { key: "loose", n: 1 });
      await Promise.all([publishSteps(leader, keysNamed(20), 1), publishSteps(leader, keysNamed(20), 1, Loose)]);
      await until(async () => victim.said("end").length === 60 && (await stateOf(stage)).first_seq > 1);
      await victim.kill();
      await Promise.all([publishSteps(leader, ["unread"], 3), publishSteps(leader, ["loose-unread"], 1, Loose)]);
      // Each round of trimming looks for the first event that is young enough to keep.
      await untilSent(stage.broker, 3, "$JS.API.CONSUMER.CREATE.>", "opt_start_time");
      expect((await stateOf(stage)).first_seq).toBe(21);
      const seen = new Set<string>();
      await stage.instance((bus) => bus.group("g", { ordered }).on("step.*", (step) => seen.add(nameOf(step as Step))));
      const wanted = ["k.1", "loose.1", "unread.1", "unread.2", "unread.3", "loose-unread.1"];
      await until(
        () => wanted.every((name) => seen.has(name)),
        () => seen,
      );
      await until(async () => (await stateOf(stage)).messages === 0);
    });
  }

  onOwnServer("delayed events outlive the instance that was forwarding them", {}, async (stage) => {
    const leader = await stage.worker();
    leader.tell({ publish: { key: "first", n: 1 }, options: { delay: 1 } });
    await leader.until(() => leader.said("end").length === 1);
    const arrivals = new Map<number, number[]>();
    const bus = await stage.instance((bus) =>
      bus.group("heir").on(Keyed, ({ n }) => arrivals.set(n, [...(arrivals.get(n) ?? []), performance.now()])),
    );
    const delays = [500, 900, 3000, 12_000];
    const publishedAt = performance.now();
    await Promise.all(delays.map((delay) => bus.publish(Keyed, { key: "k", n: delay }, { delay })));
    await leader.kill();
    await until(async () => arrivals.size === delays.length && (await stateOf(stage, "DELAYED")).messages === 0);
    for (const delay of delays) {
      expect(arrivals.get(delay)).toHaveLength(1);
      expect(Number(arrivals.get(delay)?.[0]) - publishedAt).toBeGreaterThan(delay - 50);
    }
  });

  onOwnServer(
    "a deleted event stream is reported and replaced, though its maker's clock was fast",
    {},
    async (stage) => {
      const maker = await stage.worker({ skew: 600_000 });
      maker.tell({ stop: 0 });
      await maker.exited;
      const seen = new Set<string>();
      const bus = await stage.instance((bus) => bus.group("g").on("step.*", (step) => seen.add(nameOf(step as Step))));
      const publish = (keys: string[]) =>
        Promise.all([publishSteps(bus, keys, 2), publishSteps(bus, [`${keys}`], 2, Loose)]);
      await publish(keysNamed(20));
      await untilSettled(bus, "g");
      await withClient(stage.broker.url, (jsm) => jsm.streams.delete(`LANEBUS_EVENTS_${stage.namespace}`));
      await publish(["a", "b", "c"]);
      await until(
        () => seen.size === 50 && bus.health().ok,
        () => [seen.size, bus.health()],
      );
      expect(stage.errors.map(({ message }) => message).join()).toMatch(/Stream LANEBUS_EVENTS_\S+ was gone/);
    },
  );

  onOwnServer("a server that comes back empty is reported, and set up again", {}, async (stage, server) => {
    let history = new History();
    const keys = keysNamed(40);
    const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
    const buses = await Promise.all(range(3).map(() => stage.instance(define, { partitions: 8 })));
    const [bus, leaver] = buses as [Bus, Bus];
    await publishSteps(bus, keys, 3);
    await untilSettled(bus, "g");
    await server.stop("kill");
    server.loseData();
    history = new History();
    const waiting = publishSteps(bus, keys, 3);
    await server.start();
    await waiting;
    await until(() => history.count >= 120 && buses.every((each) => each.health().ok));
    await untilBalanced(buses, 8);
    await untilSettled(bus, "g");
    for (const key of keys) expectNoSkips(history.steps.get(key), 3);
    expect(stage.codes()).toContain("RESOURCE_LOST");
    // The instances agree on the new group, so handing its partitions around repeats nothing.
    history = new History();
    await leaver.stop();
    await publishSteps(bus, keys, 1);
    await untilSettled(bus, "g");
    history.assertExact(keys, 1);
  });

  onOwnServer(
    "a killed server keeps its delayed events, and is rid of those already forwarded",
    {},
    async (stage, server) => {
      const seen = new Set<number>();
      const bus = await stage.instance((bus) => bus.group("g").on(Loose, ({ n }) => seen.add(n)));
      const publish = (numbers: number[], delay: number) =>
        Promise.all(numbers.map((n) => bus.publish(Loose, { key: "", n }, { delay })));
      for (const round of range(3)) {
        await Promise.all([publish(range(50, 100 * round), 1), publish(range(50, 100 * round + 50), 2000)]);
        await until(() => range(50, 100 * round).every((n) => seen.has(n)));
        // By now the server has stored the acks, but perhaps not the deletions.
        await sleep(300);
        await server.stop("kill");
        await server.start();
      }
      await until(() => seen.size === 300);
      await until(async () => (await stateOf(stage, "DELAYED")).messages === 0);
    },
  );

  onOwnServer(
    "a race to create the streams fails nobody, and a foreign stream in their way does",
    {},
    async (stage) => {
      for (const round of range(15)) {
        const buses = range(8).map(() => stage.bus({ namespace: `race${round}` }));
        await Promise.all(buses.map((bus) => bus.start()));
        await Promise.all(buses.map((bus) => bus.stop()));
      }
      const foreign = { name: "FOREIGN", subjects: [`lanebus.${stage.namespace}.>`] };
      await withClient(stage.broker.url, (jsm) => jsm.streams.add(foreign));
      await expect(stage.bus().start()).rejects.toThrow(/subjects overlap/);
    },
  );

  onOwnServer("an external source keeps its position through a restart", {}, async (stage, server) => {
    const seen: unknown[] = [];
    const write = (n: number) => withClient(server.url, (jsm) => jsm.jetstream().publish("orders", String(n)));
    const define = (bus: Bus) => bus.group("g", { external: "orders", key: () => "k" }).on("*", (n) => seen.push(n));
    await withClient(server.url, (jsm) => jsm.streams.add({ name: "ORDERS", subjects: ["orders"] }));
    for (const n of range(3)) {
      const bus = await stage.instance(define);
      await write(n);
      await until(() => seen.includes(n));
      await bus.stop();
      await sleep(1100);
      await withClient(server.url, (jsm) => jsm.streams.update("ORDERS", { description: `Change ${n}` }));
      await server.stop("clean");
      await server.start();
    }
    expect(seen).toEqual(range(3));
  });

  onOwnServer("a low max_payload limits events, and nothing else", { config: "max_payload: 4096" }, async (stage) => {
    await expect(stage.bus({ maxEventSize: 4096, partitions: 1 }).start()).rejects.toThrow(/room for 3584 bytes/);
    const seen = new Set<unknown>();
    let broken = true;
    const define = (bus: Bus) =>
      bus
        .group("g", { retry: { attempts: Infinity, maxDelay: 100 }, breaker: false })
        .on(Bulky, (text) => (broken ? Promise.reject(new PermanentError("é".repeat(5000))) : seen.add(text)))
        .on(Keyed, ({ key, n }) => (broken && key === "stuck" ? Promise.reject(new Error("No")) : seen.add(key + n)));
    const bus = await stage.instance(define, { partitions: 1 });
    await expect(bus.publish(Bulky, "é".repeat(1800))).rejects.toMatchObject({
      code: "EVENT_TOO_LARGE",
      message: expect.stringContaining("3584"),
    });
    const text = "x".repeat(3300);
    await bus.publish(Bulky, text, { key: "k" });
    await until(async () => (await statsOf(bus, "g")).dead === 1);
    expect(await bus.deadLetters("g").list()).toMatchObject([
      { event: { data: text }, error: { name: "PermanentError" } },
    ]);
    // So many events are left unsettled that their list outgrows a message.
    await publishSteps(bus, ["before"], 1);
    await untilSettled(bus, "g");
    await publishSteps(bus, ["stuck"], 500);
    await publishSteps(bus, ["after"], 1);
    await until(() => seen.has("after1"));
    await bus.stop();
    expect(stage.codes()).not.toContain("EVENT_TOO_LARGE");
    broken = false;
    const heir = await stage.instance(define);
    await heir.deadLetters("g").replay("all");
    await until(() => seen.has(text) && seen.has("stuck500"));
  });

  onOwnServer("at maxBytes publishes are refused, and no backlog or due event is lost", {}, async (stage, { url }) => {
    const seen: string[] = [];
    const bus = stage.bus({ transport: nats({ url, maxBytes: 300_000 }), retention: 0 });
    bus.group("g").on("*", (_, { type }) => seen.push(type));
    await bus.setup();
    await bus.publish(Keyed, { key: "first", n: 1 });
    expect(await fill(bus)).toMatchObject({ code: "BROKER_FULL", message: expect.stringMatching(/maximum bytes/) });
    const { messages } = await stateOf(stage);
    await bus.publish(Loose, { key: "x".repeat(1000), n: 1 }, { delay: 1 });
    await stage.bus({ transport: nats({ url, maxBytes: 1000 }) }).start();
    // The forwarder has been refused, and is trying again.
    await untilSent(stage.broker, 2, `lanebus.${stage.namespace}.>`, Loose.type);
    await bus.start();
    await until(() => seen.includes(Loose.type));
    expect(seen).toHaveLength(messages + 1);
  });

  onOwnServer(
    "a smaller maxBytes or retention is reported, and not even applied after a loss",
    {},
    async (stage, { url }) => {
      const events = `LANEBUS_EVENTS_${stage.namespace}`;
      const limit = () => withClient(url, async (jsm) => (await jsm.streams.info(events)).config.max_bytes);
      for (const maxBytes of [2e6, 3e6]) {
        await using bus = stage.bus({ transport: nats({ url, maxBytes }), retention: Infinity });
        await bus.setup();
      }
      const modest = stage.bus({ transport: nats({ url, maxBytes: 1e6 }), retention: 1000 });
      await modest.setup();
      expect([await limit(), stage.codes()]).toEqual([3e6, ["CONFLICT", "CONFLICT"]]);
      await withClient(url, async (jsm) => {
        await jsm.streams.purge(`LANEBUS_STATE_${stage.namespace}`);
        await jsm.streams.delete(events);
      });
      await modest.publish(Loose, { key: "a", n: 1 });
      expect([await limit(), await modest.retention()]).toEqual([3e6, Infinity]);
    },
  );

  const SMALL = {
    server: { jetstream: "max_file_store: 8MB" },
    account: {
      config: "accounts { A { jetstream { max_file: 8MB }, users: [{ user: a, password: p }] } }\nno_auth_user: a",
    },
  };

  for (const [what, setup] of Object.entries(SMALL)) {
    onOwnServer(`a backlog that fills its ${what} is still consumed, and then makes room`, setup, async (stage) => {
      const publisher = stage.bus({ retention: 0 });
      publisher.group("g").on("*", () => {});
      await publisher.setup();
      await publishSteps(publisher, keysNamed(20), 1);
      const isStored = (size: number) =>
        publisher.publish(Bulky, "x".repeat(size)).then(
          () => true,
          (error: LanebusError) => (error.code === "BROKER_FULL" ? false : Promise.reject(error)),
        );
      let stored = 20;
      while (await isStored(900_000)) stored++;
      // This one goes on taking whatever room there is.
      const finish = steadily(5, async () => (await isStored(10_000)) && stored++);
      while (await isStored(0)) stored++;
      let handled = 0;
      await stage.instance((bus) => bus.group("g").on("*", () => handled++));
      await until(() => handled >= stored);
      await finish();
      await until(() => isStored(900_000));
      expect(stage.codes()).not.toContain("OWNERSHIP_LOST");
    });
  }

  onOwnServer("a server that other software fills says so, and heals", SMALL.server, async (stage) => {
    let handled = 0;
    const bus = await stage.instance((bus) => bus.group("g").on(Keyed, () => handled++));
    await fillForeignStream(stage);
    await until(() => /broker is full/.test(bus.health().problems.join()));
    await withClient(stage.broker.url, (jsm) => jsm.streams.purge("FOREIGN"));
    await publishSteps(bus, keysNamed(20), 1);
    await until(() => handled === 20 && bus.health().ok);
  });

  onOwnServer(
    "a server too small for a reserve heals once its events are past their retention",
    { jetstream: "max_file_store: 2MB" },
    async (stage) => {
      let handled = 0;
      const bus = await stage.instance((bus) => bus.group("g").on(Keyed, () => handled++), { retention: 8000 });
      await bus.publish(Bulky, "x".repeat(900_000));
      // Time for the group to store that it has passed the event.
      await sleep(1000);
      await fillForeignStream(stage);
      await until(async () => (await stateOf(stage)).messages === 0);
      await publishSteps(bus, keysNamed(20), 1);
      await until(() => handled === 20 && bus.health().ok);
    },
  );
});
