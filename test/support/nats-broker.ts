import { type ClusterInfo, type JetStreamManager, jetstreamManager } from "@nats-io/jetstream";
import { connect, type NatsConnection } from "@nats-io/transport-node";
import { routeOf } from "../../src/port/driver.ts";
import { untilCount } from "../../src/testing/conformance/rig.ts";
import { nats } from "../../src/transports/nats/index.ts";
import { Names } from "../../src/transports/nats/storage/names.ts";
import type { Broker } from "./broker.ts";
import { NatsServer } from "./nats-server.ts";

/** Runs `use` on the official client, over a connection of its own. */
export async function withClient<T>(
  url: string | string[],
  use: (jsm: JetStreamManager, nc: NatsConnection) => Promise<T>,
) {
  const nc = await connect({ servers: url });
  try {
    return await use(await jetstreamManager(nc), nc);
  } finally {
    await nc.close();
  }
}

/** Waits until clients have sent `count` more messages to `subject` with `text` in their subject or body. */
export function untilSent({ url }: { url: string }, count: number, subject: string, text: string) {
  return withClient(url, (_, nc) => {
    let sent = 0;
    nc.subscribe(subject, {
      callback: (_, message) => void (`${message.subject} ${message.string()}`.includes(text) && sent++),
    });
    return untilCount(count, () => sent);
  });
}

/**
 * Whether a cluster could lose another node. The metadata, each stream and each durable consumer is a Raft group of its
 * own, and a restarted node catches up with them one by one. While it is behind in one, it cannot win that election,
 * and on 2.9 each of its tries restarts the timer of the node that could, so the election can take any length of time.
 * A server's healthz does not tell: it answers for throwaway consumers too, and can stay bad for good.
 */
export async function isReplicated(nodes: NatsServer[], namespace: string) {
  const names = new Names(namespace);
  const isWhole = (group?: ClusterInfo) =>
    group?.replicas?.filter(({ current }) => current).length === nodes.length - 1;
  const ask = async (jsm: JetStreamManager) => {
    const pages = await Promise.all(nodes.map((node) => node.monitor<{ meta_cluster?: ClusterInfo }>("jsz")));
    const views = pages.map((page) => page.meta_cluster);
    // Only the leader lists the replicas.
    if (!views.some(isWhole) || views.some((view) => view?.leader !== views[0]?.leader)) return false;
    const streams = await Promise.all(
      (["events", "state"] as const).map((kind) => jsm.streams.info(names.stream(kind))),
    );
    const consumers = await jsm.consumers.list(names.stream("events")).next();
    return [...streams, ...consumers.filter(({ config }) => config.durable_name)].every(({ cluster }) =>
      isWhole(cluster),
    );
  };
  const urls = nodes.map(({ url }) => url);
  return withClient(urls, ask).catch(() => false);
}

export async function launchNats() {
  return brokerOn(await NatsServer.launch());
}

export function brokerOn(server: NatsServer): Broker {
  const { url, port } = server;
  const events = (namespace: string) => new Names(namespace).stream("events");
  return {
    url,
    port,
    transport: (through = url) => nats(through),
    stop: (how) => server.stop(how),
    start: () => server.start(),
    dispose: () => server.dispose(),
    async inject(namespace, type, partition, body) {
      const subject = new Names(namespace).event("events", routeOf(partition), undefined, type);
      await withClient(url, (jsm) => jsm.jetstream().publish(subject, body));
    },
    async census(namespace) {
      const { num_connections: connections } = await server.monitor<{ num_connections: number }>("connz");
      const { state } = await withClient(url, (jsm) => jsm.streams.info(events(namespace)));
      return { connections, consumers: state.consumer_count };
    },
    resources: (namespace) =>
      withClient(url, async (jsm) => {
        const streams = await jsm.streams.names(`lanebus.${namespace}.>`).next();
        const consumers = await jsm.consumers.list(events(namespace)).next();
        return [...streams, ...consumers.flatMap(({ config }) => config.durable_name ?? [])];
      }),
    async deleteQueue(namespace, group) {
      await withClient(url, (jsm) => jsm.consumers.delete(events(namespace), new Names(namespace).consumer(group)));
    },
    async raiseAlarm(namespace) {
      const stream = events(namespace);
      await withClient(url, async (jsm) => {
        await jsm.streams.update(stream, { max_msgs: (await jsm.streams.info(stream)).state.messages });
      });
      return async () => void (await withClient(url, (jsm) => jsm.streams.update(stream, { max_msgs: -1 })));
    },
  };
}
