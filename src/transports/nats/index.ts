import { logTransport } from "../../kit/log/connection.ts";
import type { Transport } from "../../port/transport.ts";
import { NatsLog } from "./driver.ts";
import { type NatsOptions, resolveOptions } from "./options.ts";

export type { NatsMessage } from "./consume/entry.ts";
export type { NatsOptions } from "./options.ts";

/** NATS JetStream, from server 2.9 on. With no URL and no connection, it reads `NATS_URL`. */
export function nats(urlOrOptions?: string | NatsOptions): Transport {
  const options = resolveOptions(urlOrOptions);
  return logTransport("NATS", (settings) => NatsLog.open(options, settings));
}
