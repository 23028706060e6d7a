import type { Transport } from "../../src/index.ts";
import type { TransportName } from "./plan.ts";

export async function transportTo(name: TransportName, urls: readonly string[]): Promise<Transport> {
  if (name === "nats") return (await import("../../src/transports/nats/index.ts")).nats({ url: urls });
  if (name === "rabbitmq") return (await import("../../src/transports/rabbitmq/index.ts")).rabbitmq({ url: urls });
  if (name === "redis") return redisAt(urls);
  if (name === "sqlite") return (await import("../../src/transports/sqlite/index.ts")).sqlite(urls[0] as string);
  return (await import("../../src/transports/postgres/index.ts")).postgres(urls[0]);
}

/** Sentinels name a master by its own port, so the client is told which proxy stands for each. */
async function redisAt(urls: readonly string[]): Promise<Transport> {
  const [{ redis }, { Redis }] = await Promise.all([import("../../src/transports/redis/index.ts"), import("ioredis")]);
  if (urls.length === 1) return redis(urls[0]);
  const nodes = urls.map((url) => new URL(url));
  const addressOf = ({ hostname, port }: URL) => ({ host: hostname, port: Number(port) });
  const sentinels = nodes.filter(({ hash }) => hash === "#sentinel").map(addressOf);
  const natMap = Object.fromEntries(nodes.map((node) => [`${node.hostname}:${node.hash.slice(1)}`, addressOf(node)]));
  const client = new Redis({ name: "main", sentinels, natMap, updateSentinels: false, lazyConnect: true });
  // Otherwise Redis itself may lose the last confirmed events, and the checker could not tell that from a fault.
  return redis({ client, replicas: 1 });
}
