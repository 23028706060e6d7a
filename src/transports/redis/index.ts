import { logTransport, type Transport } from "../../driver.ts";
import { openDriver } from "./driver.ts";
import { type RedisOptions, resolveOptions } from "./options.ts";

export type { RedisMessage } from "./consume/entry.ts";
export type { RedisOptions } from "./options.ts";

/** Redis or Valkey as the broker. With no URL and no client, it reads `REDIS_URL`. */
export function redis(urlOrOptions?: string | RedisOptions): Transport {
  const options = resolveOptions(urlOrOptions);
  return { ...logTransport("Redis", (settings) => openDriver(options, settings)), server: options.server };
}

redis.schemes = ["redis", "rediss"];
