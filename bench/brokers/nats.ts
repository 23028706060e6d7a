import { AckPolicy, type JsMsg, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect, nanos } from "@nats-io/transport-node";
import { nats } from "../../dist/transports/nats/index.js";
import { NatsServer } from "../../test/support/nats-server.ts";
import {
  BOUNCE_DELAY,
  type BrokerBench,
  bounceEarly,
  type Client,
  type Contender,
  choosyTargets,
  type Handle,
  IN_FLIGHT,
  inLanes,
  type Payload,
  queueNames,
  queueOf,
  retryInPlace,
  SERIAL_BACKLOG,
  type Setup,
  withManyQueues,
} from "../contender.ts";
import { lanebus, ON_A_LOG } from "../lanebus.ts";

type Taker = (handle: Handle) => (message: JsMsg) => Promise<void>;

/** The official client, with a stream and a durable consumer for each queue. */
async function openBare(setup: Setup, taker: Taker, maxUnacked = -1): Promise<Client> {
  const nc = await connect({ servers: setup.url, noAsyncTraces: true });
  const [js, jsm] = [jetstream(nc), await jetstreamManager(nc)];
  const streams = queueNames(setup);
  for (const name of streams) {
    await jsm.streams.add({ name, subjects: [name] });
    await jsm.consumers.add(name, {
      durable_name: "bench",
      ack_policy: AckPolicy.Explicit,
      ack_wait: nanos(BOUNCE_DELAY),
      max_ack_pending: maxUnacked,
    });
  }
  return {
    publish: (payload) => js.publish(streams[queueOf(setup, payload)], JSON.stringify(payload)),
    async consume(handle) {
      const take = taker(handle);
      for (const consumer of await Promise.all(streams.map((name) => js.consumers.get(name, "bench")))) {
        if (setup.ordered) {
          void (async () => {
            for await (const message of await consumer.consume()) await take(message);
          })();
        } else await consumer.consume({ max_messages: 4 * IN_FLIGHT, callback: (message) => void take(message) });
      }
    },
    close: () => nc.close(),
  };
}

const handleAndAck: Taker = (handle) => async (message) => {
  await retryInPlace(handle, message.json());
  message.ack();
};

const bare: Contender = {
  name: "bare",
  label: "bare client",
  workloads: ["ordered", "faulty", "flood", "latency"],
  backlogs: { ordered: SERIAL_BACKLOG, flood: 60_000 },
  open: (setup) => openBare(setup, handleAndAck),
};

const bareMany: Contender = {
  name: "bare-256",
  label: "bare client, 256 consumers",
  workloads: ["ordered", "faulty"],
  backlogs: { ordered: 40_000 },
  runs: "last",
  open: (setup) => openBare(withManyQueues(setup), handleAndAck),
};

/** Asks of the server what partitions do: one stream, read by a filtered consumer for each. */
const barePartitioned: Contender = {
  name: "bare-partitioned",
  label: "bare client, 16 partitions",
  workloads: ["keyed-latency"],
  async open(setup) {
    const { url, name } = setup;
    const nc = await connect({ servers: url, noAsyncTraces: true });
    const [js, jsm] = [jetstream(nc), await jetstreamManager(nc)];
    await jsm.streams.add({ name, subjects: [`${name}.*`] });
    return {
      publish: (payload) => js.publish(`${name}.${queueOf(setup, payload)}`, JSON.stringify(payload)),
      async consume(handle) {
        for (const partition of queueNames(setup).keys()) {
          const config = { filter_subject: `${name}.${partition}`, ack_policy: AckPolicy.None, mem_storage: true };
          const info = await jsm.consumers.add(name, config);
          const consumer = await js.consumers.get(name, info.name);
          await consumer.consume({ callback: (message) => void handle(message.json()) });
        }
      },
      close: () => nc.close(),
    };
  },
};

const limit: Contender = {
  name: "limit",
  label: "limit: one queue, one instance",
  backlogs: { ordered: 60_000 },
  workloads: ["ordered", "faulty"],
  open: (setup) =>
    openBare(
      { ...setup, ordered: false },
      (handle) => {
        const run = inLanes(handle);
        return (message) => run(message.json()).then(() => message.ack());
      },
      16 * IN_FLIGHT,
    ),
};

/** One queue, where an early version is left unacked, to come again. */
const bouncing: Contender = {
  name: "bouncing",
  workloads: ["tickets"],
  runs: "once",
  open: (setup) =>
    openBare({ ...setup, ordered: false }, (handle) => async (message) => {
      try {
        await bounceEarly(handle)(message.json());
        message.ack();
      } catch {}
    }),
};

const moleculer: Contender = {
  name: "moleculer",
  label: "Moleculer channels",
  workloads: ["ordered", "faulty", "flood", "latency"],
  backlogs: { ordered: SERIAL_BACKLOG, flood: 40_000 },
  async open(setup) {
    const [{ ServiceBroker }, { Middleware }] = await Promise.all([import("moleculer"), import("@moleculer/channels")]);
    const adapter = {
      type: "NATS",
      options: { nats: { url: setup.url, consumerOptions: { config: { deliver_policy: "all" } } } },
    };
    const broker = new ServiceBroker({ logger: false, middlewares: [Middleware({ adapter })] });
    const names = queueNames(setup);
    await broker.start();
    for (const name of names) await broker.channelAdapter.createStream(name, [name], {});
    return {
      publish: (payload) => broker.sendToChannel(names[queueOf(setup, payload)], payload),
      async consume(handle) {
        const handler = (payload: Payload) => retryInPlace(handle, payload);
        const channel = { group: "bench", maxInFlight: setup.ordered ? 1 : IN_FLIGHT, handler };
        broker.createService({ name: "bench", channels: Object.fromEntries(names.map((name) => [name, channel])) });
        await broker.waitForServices("bench", 10_000, 10);
      },
      close: () => broker.stop(),
    };
  },
};

export default {
  async launch() {
    const server = await NatsServer.launch();
    return { url: server.url, dispose: () => server.dispose() };
  },
  contenders: [lanebus(nats, ON_A_LOG), moleculer, bare, barePartitioned, bareMany, limit, bouncing],
  targets: [
    { workload: "ordered", peer: "redis/groupmq", times: 3 },
    { workload: "ordered", peer: "nats/moleculer", times: 10 },
    { workload: "faulty", peer: "redis/groupmq", times: 2.5 },
    { workload: "faulty", peer: "nats/moleculer", times: 10 },
    { workload: "flood", peer: "nats/moleculer", times: 2 },
    { workload: "latency", peer: "nats/bare", times: 1 / 1.25 },
    { workload: "keyed-latency", peer: "nats/bare", peerWorkload: "latency", times: 1 / 1.25 },
    { workload: "tickets", peer: "nats/bouncing", times: 20 },
    ...choosyTargets("nats"),
  ],
} satisfies BrokerBench;
