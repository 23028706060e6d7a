import { serverAt } from "../../../kit/server-address.ts";
import type { ServerAddress } from "../../../port/transport.ts";
import type { ResolvedOptions } from "../options.ts";
import { settingsOf } from "./internals.ts";

const DEFAULT_PORT = 5432;

/** Undefined where pg is left to find the server in the environment. */
export function serverOf({ dial, pool }: ResolvedOptions): ServerAddress | undefined {
  const config = pool ? settingsOf(pool).config : { connectionString: dial?.connectionString };
  const { connectionString: text } = config;
  if (!text) return config.host ? { address: config.host, port: Number(config.port ?? DEFAULT_PORT) } : undefined;
  // As in pg, the query overrides the rest, and a socket's URL may have no host.
  const query = new URLSearchParams(text.split("?")[1]);
  const inUrl = serverAt(URL.canParse(text) ? new URL(text).host : undefined, DEFAULT_PORT);
  const address = query.get("host") || inUrl?.address.replace(/%2f/gi, "/");
  return address ? { address, port: Number(query.get("port")) || (inUrl?.port ?? DEFAULT_PORT) } : undefined;
}
