import { randomUUID } from "node:crypto";
import { setImmediate as tick } from "node:timers/promises";
import { type Channel, connect, type Message, type Options } from "amqplib";
import { rabbitmq } from "../../dist/transports/rabbitmq/index.js";
import { packPlain } from "../../dist/transports/rabbitmq/storage/message.js";
import { RabbitServer } from "../../test/support/rabbitmq-server.ts";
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
import { lanebus } from "../lanebus.ts";

const QUORUM = { "x-queue-type": "quorum" };

const peer = (flood: number) =>
  ({ workloads: ["ordered", "faulty", "flood", "latency"], backlogs: { ordered: SERIAL_BACKLOG, flood } }) as const;

/** Handles a queue's deliveries one at a time, with the next ones already fetched. */
function inTurn(setup: Setup, handle: Handle) {
  let last: Promise<unknown> = Promise.resolve();
  return (payload: Payload) => {
    const run = () => retryInPlace(handle, payload);
    if (!setup.ordered) return run();
    last = last.then(run);
    return last;
  };
}

const plain = (payload: Payload): { content: Buffer; options: Options.Publish } => ({
  content: Buffer.from(JSON.stringify(payload)),
  options: { persistent: true },
});

/** As large as lanebus's message, and with its properties. */
const enveloped: typeof plain = (payload) => {
  const [type, time] = ["bench.event", new Date().toISOString()];
  const body = JSON.stringify({ specversion: "1.0", id: randomUUID(), type, source: "lanebus", time, ...payload });
  return packPlain(body, type);
};

type Taker = (channel: Channel, handle: Handle) => (message: Message) => unknown;

/**
 * amqplib alone, with confirms and a channel for each queue. `asLanebus` sends lanebus's message, through a topic
 * exchange, on a connection of its own.
 */
async function openBare(setup: Setup, taker: Taker, asLanebus = false): Promise<Client> {
  const [exchange, wrap] = asLanebus ? [setup.name, enveloped] : ["", plain];
  const connection = await connect(setup.url, { noDelay: true });
  const publishing = asLanebus ? await connect(setup.url, { noDelay: true }) : connection;
  const publisher = await publishing.createConfirmChannel();
  const queues = queueNames(setup);
  for (const queue of queues) await publisher.assertQueue(queue, { arguments: QUORUM });
  const keys = exchange ? queues.map((_, index) => `${index}.bench.event`) : queues;
  if (exchange) {
    await publisher.assertExchange(exchange, "topic");
    for (const [index, queue] of queues.entries()) await publisher.bindQueue(queue, exchange, keys[index]);
  }
  return {
    publish: (payload) =>
      new Promise((resolve, reject) => {
        const { content, options } = wrap(payload);
        publisher.publish(exchange, keys[queueOf(setup, payload)], content, options, (error) =>
          error ? reject(error) : resolve(undefined),
        );
      }),
    async consume(handle) {
      const subscribe = async (queue: string) => {
        const channel = await connection.createChannel();
        const take = taker(channel, handle);
        await channel.prefetch(setup.ordered ? (16 * IN_FLIGHT) / queues.length : 4 * IN_FLIGHT);
        await channel.consume(queue, (message) => message && take(message));
      };
      await Promise.all(queues.map(subscribe));
    },
    // The last acks are still on their way.
    async close() {
      await tick();
      for (const each of new Set([connection, publishing])) await each.close();
    },
  };
}

/** A lone ack costs the broker far more, so without order it sends one whenever all in hand are done. */
function takerFor(setup: Setup): Taker {
  return (channel, handle) => {
    const run = inTurn(setup, handle);
    let inHand = 0;
    return async (message) => {
      inHand++;
      await run(JSON.parse(message.content.toString()));
      if (--inHand === 0 || setup.ordered) channel.ack(message, true);
    };
  };
}

const bare: Contender = {
  name: "bare",
  label: "bare amqplib",
  ...peer(60_000),
  open: (setup) => openBare(setup, takerFor(setup)),
};

const bareMany: Contender = {
  name: "bare-256",
  label: "bare amqplib, 256 queues",
  workloads: ["ordered", "faulty"],
  backlogs: { ordered: 40_000 },
  runs: "last",
  open: (setup) => openBare(withManyQueues(setup), takerFor(setup)),
};

const limit: Contender = {
  name: "limit",
  label: "limit: one queue, one instance",
  backlogs: { ordered: 60_000 },
  workloads: ["ordered", "faulty"],
  open: (setup) =>
    openBare({ ...setup, queues: 1 }, (channel, handle) => {
      const run = inLanes(handle);
      return (message) => run(JSON.parse(message.content.toString())).then(() => channel.ack(message));
    }),
};

/** Asks of the broker all that lanebus does, which leaves only lanebus's own work out. */
const bareEnveloped: Contender = {
  name: "bare-enveloped",
  label: "bare amqplib, same message",
  backlogs: { flood: 60_000 },
  workloads: ["flood", "latency"],
  open: (setup) => openBare(setup, takerFor(setup), true),
};

/** One queue, where an early version goes back to the broker after the usual wait for a redelivery. */
const bouncing: Contender = {
  name: "bouncing",
  workloads: ["tickets"],
  runs: "once",
  open: (setup) =>
    openBare({ ...setup, ordered: false }, (channel, handle) => async (message) => {
      try {
        await bounceEarly(handle)(JSON.parse(message.content.toString()));
        channel.ack(message);
      } catch {
        setTimeout(() => channel.nack(message), BOUNCE_DELAY);
      }
    }),
};

const rascal: Contender = {
  name: "rascal",
  label: "Rascal",
  ...peer(10_000),
  async open(setup) {
    const { BrokerAsPromised, withDefaultConfig } = (await import("rascal")).default;
    const queues = queueNames(setup);
    const each = (make: (queue: string) => object) => Object.fromEntries(queues.map((queue) => [queue, make(queue)]));
    const vhost = {
      connection: { url: setup.url, socketOptions: { noDelay: true } },
      publicationChannelPools: { confirmPool: { max: 20, min: 20, autostart: true } },
      queues: each(() => ({ options: { arguments: QUORUM } })),
      publications: each((queue) => ({ queue, confirm: true })),
      subscriptions: each((queue) => ({ queue, prefetch: IN_FLIGHT })),
    };
    const broker = await BrokerAsPromised.create(withDefaultConfig({ vhosts: { "/": vhost } }));
    return {
      async publish(payload) {
        const publication = await broker.publish(queues[queueOf(setup, payload)], payload);
        await new Promise((resolve, reject) => publication.on("success", resolve).on("error", reject));
      },
      async consume(handle) {
        for (const queue of queues) {
          const run = inTurn(setup, handle);
          const subscription = await broker.subscribe(queue);
          subscription.on("message", (_: unknown, payload: Payload, ack: () => void) => run(payload).then(() => ack()));
        }
      },
      close: () => tick().then(() => broker.shutdown()),
    };
  },
};

const rabbitmqClient: Contender = {
  name: "rabbitmq-client",
  ...peer(40_000),
  async open(setup) {
    const { Connection } = await import("rabbitmq-client");
    const connection = new Connection({ url: setup.url.replace("//", "//guest:guest@"), noDelay: true });
    const queues = queueNames(setup);
    const queueOptions = { durable: true, arguments: QUORUM };
    for (const queue of queues) await connection.queueDeclare({ queue, ...queueOptions });
    const publisher = connection.createPublisher({ confirm: true });
    const consumers: { close(): Promise<void> }[] = [];
    return {
      publish: (payload) => publisher.send({ routingKey: queues[queueOf(setup, payload)], durable: true }, payload),
      async consume(handle) {
        for (const queue of queues) {
          const concurrency = setup.ordered ? 1 : IN_FLIGHT;
          const options = { queue, queueOptions, concurrency, qos: { prefetchCount: IN_FLIGHT } };
          consumers.push(connection.createConsumer(options, ({ body }) => retryInPlace(handle, body)));
        }
      },
      async close() {
        await Promise.all([publisher, ...consumers].map((each) => each.close()));
        await connection.close();
      },
    };
  },
};

export default {
  async launch() {
    const server = await RabbitServer.launch();
    return { url: server.url, dispose: () => server.dispose() };
  },
  contenders: [lanebus(rabbitmq), rascal, rabbitmqClient, bare, bareEnveloped, bareMany, limit, bouncing],
  targets: [
    { workload: "ordered", peer: "redis/groupmq", times: 3 },
    { workload: "ordered", peer: "rabbitmq/rascal", times: 10 },
    { workload: "faulty", peer: "redis/groupmq", times: 2.5 },
    { workload: "faulty", peer: "rabbitmq/rascal", times: 10 },
    { workload: "flood", peer: "rabbitmq/bare", times: 0.9 },
    { workload: "latency", peer: "rabbitmq/bare", times: 1 / 1.25 },
    { workload: "keyed-latency", peer: "rabbitmq/bare", peerWorkload: "latency", times: 1 / 1.25 },
    { workload: "tickets", peer: "rabbitmq/bouncing", times: 20 },
    ...choosyTargets("rabbitmq"),
  ],
} satisfies BrokerBench;
