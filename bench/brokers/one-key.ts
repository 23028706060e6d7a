/**
 * What limits one key, shown with the bare clients: the rate of one publish at a time, and what becomes of the order
 * with several at once. Run: npx tsx bench/brokers/one-key.ts
 */
import { setTimeout as sleep } from "node:timers/promises";
import { jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect as connectNats, nanos } from "@nats-io/transport-node";
import { connect as connectRabbit } from "amqplib";
import pg from "pg";
import { launchNatsCluster, NatsServer } from "../../test/support/nats-server.ts";
import { PostgresServer } from "../../test/support/postgres-server.ts";
import { RabbitServer } from "../../test/support/rabbitmq-server.ts";
import { IN_FLIGHT } from "../contender.ts";
import { format, perSecond, timed } from "../figures.ts";

const EVENTS = 3000;
const BODY = Buffer.alloc(400, "x");

async function rateOf(events: number, inFlight: number, send: () => Promise<unknown>) {
  let left = events;
  const worker = async () => {
    while (left-- > 0) await send();
  };
  return format(perSecond(events, await timed(() => Promise.all(Array.from({ length: inFlight }, worker)))));
}

async function showRates(broker: string, database: pg.Client, send: () => Promise<unknown>) {
  await database.query(`TRUNCATE rows; INSERT INTO rows SELECT generate_series(1, ${EVENTS})`);
  let id = 0;
  const relay = () => send().then(() => database.query("DELETE FROM rows WHERE id = $1", [++id]));
  console.log(`${broker}, ${IN_FLIGHT} unconfirmed: ${await rateOf(20 * EVENTS, IN_FLIGHT, send)} a second`);
  console.log(`${broker}, one at a time: ${await rateOf(EVENTS, 1, send)} a second`);
  console.log(`${broker}, one at a time, each followed by a DELETE: ${await rateOf(EVENTS, 1, relay)} a second`);
}

async function onRabbit(url: string, database: pg.Client) {
  const connection = await connectRabbit(url, { noDelay: true });
  const channel = await connection.createConfirmChannel();
  const send = (queue: string, body: Buffer) =>
    new Promise<boolean>((resolve) => channel.sendToQueue(queue, body, { persistent: true }, (nack) => resolve(!nack)));
  await channel.assertQueue("rates", { arguments: { "x-queue-type": "quorum" } });
  await showRates("RabbitMQ", database, () => send("rates", BODY));

  // A queue with a length limit refuses while it is full, and takes again as soon as its consumer has made room.
  const limited = { "x-queue-type": "quorum", "x-max-length": 10, "x-overflow": "reject-publish" };
  await channel.assertQueue("limited", { arguments: limited });
  const reader = await connection.createChannel();
  await reader.prefetch(10);
  await reader.consume("limited", (message) => message && reader.ack(message));
  let [refused, passed] = [0, 0];
  let last: { isAnswered: boolean; taken: Promise<boolean> } | undefined;
  await rateOf(20 * EVENTS, IN_FLIGHT, async () => {
    const ahead = last?.isAnswered === false ? last : undefined;
    const own = { isAnswered: false, taken: send("limited", BODY) };
    last = own;
    const taken = await own.taken;
    own.isAnswered = true;
    if (!taken) refused++;
    else if (ahead && !(await ahead.taken)) passed++;
  });
  console.log(`RabbitMQ refused ${refused} messages, and after ${passed} of them took the next, already on its way`);

  // amqplib has no call for transactions, so these are the protocol's numbers for tx.select and tx.commit.
  await channel.assertQueue("transaction", { arguments: limited });
  const inTransaction = (await connection.createChannel()).on("error", () => {});
  const call = (method: number) =>
    (inTransaction as unknown as { rpc(...args: unknown[]): Promise<unknown> }).rpc(method, {}, method + 1);
  await call((90 << 16) + 10);
  let committed = 0;
  for (; committed < 100; committed += 20) {
    for (let count = 0; count < 20; count++) inTransaction.sendToQueue("transaction", BODY, { persistent: true });
    await call((90 << 16) + 20);
  }
  const { messageCount } = await channel.checkQueue("transaction");
  console.log(`RabbitMQ confirmed transactions of ${committed} messages, and its full queue kept ${messageCount}`);
  await connection.close();
}

/** With `Nats-Expected-Last-Msg-Id`, a message is stored only straight after the one that it names. */
async function onNats(url: string, clusterUrl: string, database: pg.Client) {
  const [single, cluster] = [await connectNats({ servers: url }), await connectNats({ servers: clusterUrl })];
  const streamOn = async (nc: typeof single, name: string, config: object) => {
    const manager = await jetstreamManager(nc);
    await manager.streams.add({ name, subjects: [name], ...config });
    const client = jetstream(nc);
    const send = (id: string, after?: string) => client.publish(name, id, { msgID: id, expect: { lastMsgID: after } });
    const stored = async () => {
      const { messages } = (await manager.streams.info(name)).state;
      const read = async (seq: number) => (await manager.streams.getMessage(name, { seq }))?.string();
      return (await Promise.all(Array.from({ length: messages }, (_, index) => read(index + 1)))).join(" ");
    };
    return { client, send, stored };
  };
  const { client } = await streamOn(single, "rates", {});
  await showRates("NATS", database, () => client.publish("rates", BODY));

  const forgetful = await streamOn(single, "forgetful", { duplicate_window: nanos(1000) });
  for (const pause of [600, 0]) {
    await forgetful.send("1");
    await sleep(pause);
    await Promise.all([forgetful.send("2", "1"), forgetful.send("3", "2")]);
    await sleep(pause);
  }
  await forgetful.send("4");
  console.log(`NATS, given a chain again as its duplicate window ends, stored ${await forgetful.stored()}`);

  const chained = await streamOn(single, "chained", {});
  await Promise.all([chained.send("1"), chained.send("2", "1"), chained.send("3", "2")]);
  const { streams } = await jetstreamManager(single);
  await streams.add({ name: "mirror", mirror: { name: "chained", opt_start_seq: 2 } });
  await sleep(2000);
  const { messages: mirrored } = (await streams.info("mirror")).state;
  console.log(`A NATS ${single.info?.version} mirror that starts inside a chain copied ${mirrored} of 2`);

  const replicated = await streamOn(cluster, "replicated", { num_replicas: 3 });
  for (const id of ["1", "other"]) await replicated.send(id);
  await replicated.send("2", "1").catch(() => {});
  const next = await replicated.send("3").then(() => "confirmed", String);
  console.log(`A NATS ${cluster.info?.version} cluster refused a chained message. The next message: ${next}`);
  await Promise.all([single.close(), cluster.close()]);
}

const [store, rabbit, nats] = [await PostgresServer.launch(), await RabbitServer.launch(), await NatsServer.launch()];
const nodes = await launchNatsCluster();
const database = new pg.Client(store.url);
try {
  await database.connect();
  await database.query("CREATE TABLE rows (id integer PRIMARY KEY)");
  await onRabbit(rabbit.url, database);
  await onNats(nats.url, nodes[0].url, database);
} finally {
  await database.end();
  await Promise.all([store, rabbit, nats, ...nodes].map((server) => server.dispose()));
}
