import { execFileSync } from "node:child_process";
import { DiscardPolicy } from "@nats-io/jetstream";
import { describe, expect } from "vitest";
import type { Bus, BusOptions, GroupOptions } from "../../src/index.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  publishSteps,
  until,
  untilBalanced,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { nats } from "../../src/transports/nats/index.ts";
import type { Stage } from "../scenarios/stage.ts";
import { withClient } from "../support/nats-broker.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { onOwnServer } from "./own-server.ts";

const MIB = 1024 * 1024;

function account(jetstream: string, limits = "") {
  return {
    config: `accounts { A { jetstream { ${jetstream} }, limits { ${limits} }, users: [{ user: a, password: p }] } }\nno_auth_user: a`,
  };
}

function refusal(naming: RegExp, code = "BROKER_REFUSED") {
  return { code, message: expect.stringMatching(naming) };
}

/** Starts one bus with these groups, and sees each of them get keyed, unkeyed and delayed events. */
async function expectAllServed(stage: Stage, groups: string[], options: Partial<BusOptions> = {}) {
  let handled = 0;
  const define = (bus: Bus) => groups.map((name) => bus.group(name).on("step.*", () => handled++));
  const bus = await stage.instance(define, options);
  await Promise.all([
    publishSteps(bus, keysNamed(100), 1),
    publishSteps(bus, keysNamed(100), 1, Loose),
    bus.publish(Keyed, { key: "late", n: 1 }, { delay: 50 }),
  ]);
  await until(
    () => handled === 201 * groups.length,
    () => [handled, bus.health()],
  );
  expect(bus.health().problems).toEqual([]);
  return bus;
}

function startGroup(stage: Stage, name: string, options: GroupOptions = {}) {
  return stage.instance((bus) => bus.group(name, options).on(Keyed, () => {}));
}

function streamConfigs({ broker, namespace }: Stage) {
  const names = ["EVENTS", "DEAD", "DELAYED", "STATE"].map((kind) => `LANEBUS_${kind}_${namespace}`);
  return withClient(broker.url, (jsm) => Promise.all(names.map(async (name) => (await jsm.streams.info(name)).config)));
}

describeWith("nats-server", natsServerPath, "the limits of NATS servers and accounts", () => {
  const minor = Number(/v2\.(\d+)/.exec(execFileSync(natsServerPath as string, ["-v"], { encoding: "utf8" }))?.[1]);

  describe.skipIf(minor < 15)("from 2.15", () => {
    const small = { jetstream: "limits { default_max_consumers: 20 }" };

    onOwnServer("groups run past the default limit on consumers", small, async (stage) => {
      await expectAllServed(stage, ["a", "b", "c"]);
      expect(stage.errors).toEqual([]);
    });

    const nextAcks = { config: "feature_flags { js_ack_fc_v2: true }" };

    onOwnServer("events are settled in the ack format that is to become the default", nextAcks, async (stage) => {
      await untilSettled(await expectAllServed(stage, ["a"]), "a");
      expect(stage.errors).toEqual([]);
    });

    onOwnServer("a stream's own limit on consumers is kept", small, async (stage, server) => {
      await startGroup(stage, "a");
      const limit = { description: (await streamConfigs(stage))[0]?.description, max_consumers: 25 };
      await withClient(server.url, (jsm) => jsm.streams.update(`LANEBUS_EVENTS_${stage.namespace}`, limit));
      await expect(startGroup(stage, "b")).rejects.toMatchObject(refusal(/max_consumers/));
    });
  });

  onOwnServer(
    "a group that passes max_consumers fails to start, and the rest run",
    account("max_consumers: 30"),
    async (stage) => {
      const first = await expectAllServed(stage, ["a"]);
      await expect(startGroup(stage, "b")).rejects.toMatchObject(refusal(/max_consumers/));
      await expect(startGroup(stage, "c", { broadcast: true })).rejects.toMatchObject(refusal(/max_consumers/));
      // Another instance only takes over readers.
      const second = await stage.instance((bus) => bus.group("a").on("step.*", () => {}));
      await untilBalanced([first, second]);
      await until(() => first.health().ok && second.health().ok);
    },
  );

  onOwnServer(
    "a group that passes max_subscriptions fails to start",
    account("", "max_subscriptions: 30"),
    async (stage) => {
      await (await expectAllServed(stage, ["a"])).stop();
      await expect(expectAllServed(stage, ["a", "b"])).rejects.toMatchObject(refusal(/max_subscriptions/));
    },
  );

  onOwnServer("too low a max_streams is named", account("max_streams: 2"), async (stage) => {
    await expect(stage.bus().start()).rejects.toMatchObject(refusal(/four streams.*max_streams/));
  });

  const SMALL_PULLS = { jetstream: "limits { max_request_batch: 3, max_ack_pending: 10 }" };

  onOwnServer("pulls keep to max_request_batch", SMALL_PULLS, async (stage) => {
    await expectAllServed(stage, ["a"]);
    expect(stage.errors).toEqual([]);
  });

  const HOSTED = account(
    "max_bytes_required: true, max_file: 200MB, max_mem: 0, max_streams: 10, max_consumers: 100",
    "max_subscriptions: 100",
  );

  onOwnServer("with max_bytes_required, each stream gets a share of maxBytes", HOSTED, async (stage, server) => {
    const withLimit = (mib: number) => ({ transport: nats({ url: server.url, maxBytes: mib * MIB }) });
    const limits = async () => (await streamConfigs(stage)).map(({ max_bytes }) => max_bytes / MIB);
    await expect(stage.bus().start()).rejects.toMatchObject(refusal(/Set "maxBytes"/));
    await expectAllServed(stage, ["a", "b", "c", "d"], withLimit(40));
    expect(await limits()).toEqual([40, 20, 10, 10]);
    for (const { discard } of await streamConfigs(stage)) expect(discard).toBe(DiscardPolicy.New);

    await stage.bus(withLimit(80)).start();
    const plain = await stage.instance(() => {});
    expect([await limits(), stage.errors]).toEqual([[80, 40, 20, 20], []]);
    await withClient(server.url, (jsm) => jsm.streams.delete(`LANEBUS_DEAD_${stage.namespace}`));
    await until(() => plain.stats().catch(() => false));
    expect(await limits()).toEqual([80, 40, 20, 20]);
  });

  onOwnServer("a maxBytes whose shares do not fit is named", HOSTED, async (stage, server) => {
    const bus = stage.bus({ transport: nats({ url: server.url, maxBytes: 150 * MIB }) });
    await expect(bus.start()).rejects.toMatchObject(refusal(/Lower "maxBytes".*twice/, "BROKER_FULL"));
  });
});
