import { createRequire } from "node:module";
import { LanebusError } from "./errors.ts";
import { serverAt } from "./kit/server-address.ts";
import type { Store } from "./port/store.ts";
import type { ServerAddress, Transport } from "./port/transport.ts";
import { invalidOption } from "./support/options.ts";
import { memory } from "./transports/memory/index.ts";
import { serverOf } from "./transports/postgres/client/server.ts";
import { resolveOptions } from "./transports/postgres/options.ts";
import { storeOn } from "./transports/postgres/store/index.ts";

interface Scheme {
  /** The packages that the transport needs, each with its range in package.json. */
  readonly peers: readonly string[];
  load(url: string): Promise<Transport>;
  store?(url: string): Store;
}

const NATS: Scheme = {
  peers: ["@nats-io/transport-node@~3.4.0", "@nats-io/jetstream@~3.4.0"],
  load: async (url) => (await import("./transports/nats/index.ts")).nats(url),
};

const POSTGRES: Scheme = {
  peers: ["pg@~8.23.1"],
  load: async (url) => (await import("./transports/postgres/index.ts")).postgres(url),
  store: (url) => {
    const options = resolveOptions(url);
    const { schema } = options;
    return storeOn(async () => (await import("./transports/postgres/store/default-pool.ts")).poolFor(options), {
      schema,
    });
  },
};

const RABBITMQ: Scheme = {
  peers: ["amqplib@~2.4.4"],
  load: async (url) => (await import("./transports/rabbitmq/index.ts")).rabbitmq(url),
};

const EVENT_STORE: Scheme = {
  peers: [],
  load: async (url) => (await import("./transports/eventstore/index.ts")).eventStore(url),
};

const SCHEMES = new Map<string, Scheme>([
  ["nats", NATS],
  ["tls", NATS],
  ["amqp", RABBITMQ],
  ["amqps", RABBITMQ],
  ["postgres", POSTGRES],
  ["postgresql", POSTGRES],
  ["http", EVENT_STORE],
  ["https", EVENT_STORE],
]);

const PORTS: Record<string, number> = { nats: 4222, tls: 4222, amqp: 5672, amqps: 5671, http: 80, https: 443 };

/** The transport would say, but it is not loaded before the first publish has been measured. */
function serverIn(scheme: string, urls: string): ServerAddress | undefined {
  const port = PORTS[scheme];
  if (port === undefined) return serverOf(resolveOptions(urls));
  const [first = ""] = urls.split(/,(?=[^@]*$|\s*\w+:\/\/)/);
  const url = URL.canParse(first) ? new URL(first) : undefined;
  // An unescaped symbol in a password makes part of the login pass for the host.
  return url && !`${url.pathname}${url.search}${url.hash}`.includes("@") ? serverAt(url.host, port) : undefined;
}

function checkInstalled(scheme: string, { peers }: Scheme): void {
  try {
    for (const peer of peers) createRequire(import.meta.url).resolve(peer.slice(0, peer.lastIndexOf("@")));
  } catch (cause) {
    const message = `A ${scheme}:// URL needs its broker's client. Run: npm install ${peers.join(" ")}`;
    throw new LanebusError("UNSUPPORTED", message, { cause });
  }
}

/** Picks the transport by the URL's scheme, and loads only that one's client. `memory://` is a new `memory()`. */
export function fromUrl(url: string): Transport {
  const name = typeof url === "string" ? /^([a-z][a-z\d+.-]*):\/\//i.exec(url)?.[1]?.toLowerCase() : undefined;
  if (name === "memory") return memory();
  const scheme = name === undefined ? undefined : SCHEMES.get(name);
  if (name === undefined || !scheme) {
    const known = ["memory", ...SCHEMES.keys()].map((each) => `${each}://`).join(", ");
    const found = name === undefined ? (url ? "has no scheme" : "is missing") : `begins with ${name}://`;
    throw invalidOption(`The URL for fromUrl() ${found}. Give one that begins with one of: ${known}`);
  }
  checkInstalled(name, scheme);
  return {
    name,
    server: serverIn(name, url),
    store: scheme.store?.(url),
    open: async (settings) => (await scheme.load(url)).open(settings),
  };
}
