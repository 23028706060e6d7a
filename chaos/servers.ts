/** The private servers of a run. */
import { isReplicated, withClient } from "../test/support/nats-broker.ts";
import { launchNatsCluster, NatsServer } from "../test/support/nats-server.ts";
import { PostgresServer } from "../test/support/postgres-server.ts";
import { launchRabbitCluster, RabbitServer } from "../test/support/rabbitmq-server.ts";
import { RedisServer, SentinelGroup } from "../test/support/redis-server.ts";
import { launchSqlite } from "../test/support/sqlite-broker.ts";
import type { TransportName } from "./worker/plan.ts";

/** By default, RabbitMQ waits three minutes to pass on again a delayed event that a restart interrupted. */
const advanced = "{dead_letter_worker_publisher_confirm_timeout, 5000}";

export interface Server {
  readonly url: string;
  readonly port: number;
  /** Of a broker that is a file. It has no links, and to stop it is to keep its write lock. */
  readonly path?: string;
  stop(how: "clean" | "kill"): Promise<void>;
  start(): Promise<void>;
  dispose(): Promise<void>;
}

export interface Broker {
  readonly nodes: readonly Server[];
  /** The node whose loss hurts most. `lot` chooses, where several lead something. */
  leader(lot: number): Promise<Server>;
  /** Whether a node that has started again could stand in for another. */
  isWhole(): Promise<boolean>;
}

export function alone(node: Server): Broker {
  return { nodes: [node], leader: async () => node, isWhole: async () => true };
}

async function natsCluster(): Promise<Broker> {
  const nodes = await launchNatsCluster();
  const urls = nodes.map(({ url }) => url);
  return {
    nodes,
    async leader(lot) {
      const stream = `LANEBUS_${lot % 2 === 0 ? "EVENTS" : "STATE"}_default`;
      const { cluster } = await withClient(urls, (jsm) => jsm.streams.info(stream));
      const leader = nodes[Number(cluster?.leader?.slice(1))];
      if (!leader) throw new Error(`${stream} has no leader`);
      return leader;
    },
    isWhole: () => isReplicated(nodes, "default"),
  };
}

async function rabbitCluster(): Promise<Broker> {
  const nodes = await launchRabbitCluster(advanced);
  return {
    nodes,
    async leader() {
      const leaders = await (nodes[0] as RabbitServer).ctl("list_queues", "leader");
      const led = ({ name }: RabbitServer): number => leaders.split(name).length;
      return nodes.reduce((most, node) => (led(node) > led(most) ? node : most));
    },
    isWhole: async () => true,
  };
}

/** A URL's fragment says what the node is, since a proxy changes its port. */
async function redisSentinel(): Promise<Broker> {
  const group = await SentinelGroup.launch({ replicas: 2, sentinels: 3, downAfter: 2000 });
  const labelled = (server: RedisServer, label: string | number): Server => ({
    url: `${server.url}#${label}`,
    port: server.port,
    stop: (how) => server.stop(how),
    start: () => server.start(),
    dispose: () => server.dispose(),
  });
  return {
    nodes: [
      ...group.servers.map((server) => labelled(server, server.port)),
      ...group.sentinels.map((server) => labelled(server, "sentinel")),
    ],
    leader: () => group.master(),
    isWhole: () => group.isWhole(),
  };
}

export async function launchBroker(transport: TransportName, cluster: boolean): Promise<Broker> {
  // With more threads than free cores, a NATS server spends its time handing locks from one to another.
  process.env.GOMAXPROCS ??= "1";
  if (transport === "nats") return cluster ? natsCluster() : alone(await NatsServer.launch());
  if (transport === "rabbitmq") return cluster ? rabbitCluster() : alone(await RabbitServer.launch({ advanced }));
  if (transport === "redis") return cluster ? redisSentinel() : alone(await RedisServer.launch());
  if (transport === "sqlite") return alone(await launchSqlite());
  return alone(await PostgresServer.launch());
}
