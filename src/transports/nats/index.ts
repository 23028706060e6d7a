import { logTransport } from "../../kit/log/connection.ts";
import { serverAt } from "../../kit/server-address.ts";
import type { Transport } from "../../port/transport.ts";
import { NatsLog } from "./driver.ts";
import { type NatsOptions, resolveOptions } from "./options.ts";

export type { NatsMessage } from "./consume/entry.ts";
export type { NatsOptions } from "./options.ts";

/** NATS JetStream, from server 2.9 on. With no URL and no connection, it reads `NATS_URL`. */
export function nats(urlOrOptions?: string | NatsOptions): Transport {
  const options = resolveOptions(urlOrOptions);
  const server = serverAt(options.connection?.getServer() ?? [options.client.servers].flat()[0], 4222);
  return { ...logTransport("NATS", (settings) => NatsLog.open(options, settings)), server };
}

nats.schemes = ["nats", "tls"];
