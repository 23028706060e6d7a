import type { StreamConfig } from "@nats-io/jetstream";
import { expect } from "vitest";
import { type Bus, type LanebusError, PermanentError } from "../../src/index.ts";
import { Keyed, Loose, statsOf, until } from "../../src/testing/conformance/rig.ts";
import { Bulky, type Stage } from "../scenarios/stage.ts";
import { untilSent, withClient } from "../support/nats-broker.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { onOwnServer } from "./own-server.ts";

const SMALL = {
  server: { jetstream: "max_file_store: 8MB" },
  account: {
    config: "accounts { A { jetstream { max_file: 8MB }, users: [{ user: a, password: p }] } }\nno_auth_user: a",
  },
};

function infoOf({ broker, namespace }: Stage, kind: string) {
  return withClient(broker.url, (jsm) => jsm.streams.info(`LANEBUS_${kind}_${namespace}`));
}

function configure({ broker, namespace }: Stage, kind: string, config: Partial<StreamConfig>) {
  return withClient(broker.url, (jsm) => jsm.streams.update(`LANEBUS_${kind}_${namespace}`, config));
}

function isStored(bus: Bus, size: number, delay?: number) {
  return bus.publish(Bulky, "x".repeat(size), { delay }).then(
    () => true,
    (error: LanebusError) => (error.code === "BROKER_FULL" ? false : Promise.reject(error)),
  );
}

/** A bus that has declared the group "g", and does not consume. */
async function publisherOn(stage: Stage) {
  const publisher = stage.bus({ retention: 0 });
  publisher.group("g").on("*", () => {});
  await publisher.setup();
  return publisher;
}

async function fill(publisher: Bus, delay?: number) {
  for (const size of [100_000, 1000, 0]) while (await isStored(publisher, size, delay));
}

function fillUntilShut(stage: Stage, publisher: Bus, delay?: number) {
  return until(async () => {
    await fill(publisher, delay);
    return (await infoOf(stage, "EVENTS")).config.max_msg_size === 1;
  });
}

describeWith("nats-server", natsServerPath, "a full NATS server", () => {
  for (const [what, setup] of Object.entries(SMALL)) {
    onOwnServer(`dead letters that have filled its ${what} can be dropped`, setup, async (stage) => {
      const letters = (await publisherOn(stage)).deadLetters("g");
      let count = 0;
      await withClient(stage.broker.url, async (jsm) => {
        const add = (size: number) => jsm.jetstream().publish(`lanebus.${stage.namespace}.dead.g`, "x".repeat(size));
        for (const size of [100_000, 1000, 0]) while (await add(size).catch(() => false)) count++;
      });
      expect(count).toBeGreaterThan(50);
      expect(await letters.drop("all")).toBe(count);
    });

    onOwnServer(`a dead letter at the head of a backlog does not keep its ${what} full`, setup, async (stage) => {
      const publisher = await publisherOn(stage);
      await publisher.publish(Keyed, { key: "k", n: 1 });
      await fill(publisher);
      const handle = (_: unknown, { type }: { type: string }) =>
        type === Keyed.type ? Promise.reject(new PermanentError("No")) : undefined;
      const bus = await stage.instance((bus) => bus.group("g").on("*", handle));
      await until(async () => (await statsOf(bus, "g")).dead === 1 && isStored(publisher, 900_000));
    });
  }

  onOwnServer("retries an unkeyed event in place", SMALL.server, async (stage) => {
    const publisher = await publisherOn(stage);
    await publisher.publish(Loose, { key: "k", n: 1 });
    await fillUntilShut(stage, publisher);
    const attempts: number[] = [];
    await stage.instance((bus) =>
      bus.group("g", { retry: { delay: 10 } }).on("*", (_, { type, attempt }) => {
        if (type === Loose.type && attempts.push(attempt) < 3) throw new Error("Not yet");
      }),
    );
    await until(() => attempts.length === 3 && isStored(publisher, 100_000));
    expect(attempts).toEqual([1, 2, 3]);
  });

  onOwnServer("forwards the delayed events that have filled it", SMALL.server, async (stage) => {
    const publisher = await publisherOn(stage);
    await fillUntilShut(stage, publisher, 4000);
    const { messages } = (await infoOf(stage, "DELAYED")).state;
    const seen = new Set<string>();
    await stage.instance((bus) => bus.group("g").on("*", (_, { id }) => seen.add(id)));
    await until(() => seen.size >= messages && isStored(publisher, 100_000, 1));
  });

  onOwnServer(
    "opens after a restart with more storage, with the limits it had",
    SMALL.server,
    async (stage, server) => {
      const publisher = await publisherOn(stage);
      const { config } = await configure(stage, "EVENTS", { max_msg_size: 500_000 });
      await fillUntilShut(stage, publisher);
      await publisher.stop();
      await server.stop("kill");
      server.configure("", "max_file_store: 64MB");
      await server.start();
      const heir = stage.bus();
      await until(() => isStored(heir, 100_000));
      expect((await infoOf(stage, "EVENTS")).config).toEqual(config);
    },
  );

  for (const hasReserve of [true, false]) {
    const setup = { config: SMALL.account.config.replace("8MB", hasReserve ? "8MB" : "1MB") };
    onOwnServer(`a new binding in a full account loses no backlog (reserve: ${hasReserve})`, setup, async (stage) => {
      const publisher = stage.bus();
      publisher.group("g").on(Bulky, () => {});
      const upgraded = stage.bus();
      upgraded.group("g").on(`${"long".repeat(20)}.*`, () => {});
      await publisher.setup();
      await upgraded.stats();
      await fill(publisher);
      const { messages } = (await infoOf(stage, "EVENTS")).state;
      if (hasReserve) await upgraded.setup();
      else await expect(upgraded.setup()).rejects.toMatchObject({ code: "BROKER_FULL" });
      expect(await statsOf(publisher, "g")).toMatchObject({ backlog: messages });
    });
  }

  onOwnServer("the reserve pushes no record out of a state stream that has a max_bytes", {}, async (stage) => {
    const publisher = await publisherOn(stage);
    await configure(stage, "STATE", { max_bytes: 1_000_000 });
    await publisher.publish(Bulky, "x".repeat(300_000));
    // The second look at the reserve comes after whatever the first one wrote.
    await untilSent(stage.broker, 2, "$JS.API.STREAM.INFO.>", "reserve");
    expect(await statsOf(publisher, "g")).toMatchObject({ backlog: 1 });
  });
});
