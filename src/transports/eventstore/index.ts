import { serverAt } from "../../kit/server-address.ts";
import type { Transport } from "../../port/transport.ts";
import { NAME } from "./client/errors.ts";
import { EventStoreConnection } from "./connection.ts";
import { type EventStoreOptions, resolveOptions } from "./options.ts";

export { type EventStoreEntry, streamOf } from "./consume/entry.ts";
export type { EventStoreOptions } from "./options.ts";

/** Event Store (KurrentDB) over HTTP, as a source for `external` groups. With no URL, it reads `EVENT_STORE_URL`. */
export function eventStore(urlOrOptions?: string | EventStoreOptions): Transport {
  const options = resolveOptions(urlOrOptions);
  const server = serverAt(options.url.host, options.url.protocol === "https:" ? 443 : 80);
  return { name: NAME, server, open: (settings) => EventStoreConnection.open(options, settings) };
}

eventStore.schemes = ["http", "https"];
