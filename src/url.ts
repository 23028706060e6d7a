import { createRequire } from "node:module";
import { LanebusError } from "./errors.ts";
import { serverAt } from "./kit/server-address.ts";
import type { Store } from "./port/store.ts";
import type { ServerAddress, Transport } from "./port/transport.ts";
import { checkValue, invalidOption, type Rule, rule } from "./support/options.ts";
import { memory } from "./transports/memory/index.ts";
import { serverOf } from "./transports/postgres/client/server.ts";
import { resolveOptions } from "./transports/postgres/options.ts";
import { storeOn } from "./transports/postgres/store/index.ts";
import { resolveOptions as resolveFiles } from "./transports/sqlite/options.ts";
import { storeAt } from "./transports/sqlite/store/index.ts";

/** A function such as `nats`, which makes a transport from a URL. */
export interface TransportFactory {
  (url: string): Transport;
  /** What its URLs begin with, in lower case and without "://". */
  readonly schemes: readonly string[];
}

/** A transport of this package, for a call with no list. It is loaded only when the bus connects. */
interface BuiltIn {
  /** The name of its factory, and in lower case of its folder. */
  readonly factory: string;
  readonly schemes: readonly string[];
  /** The packages that it needs, each with its range in package.json. */
  readonly peers: readonly string[];
  /** The transport would say, but it is not loaded before the first publish has been measured. */
  server?(url: string, scheme: string): ServerAddress | undefined;
  store?(url: string): Store;
  /** The URL in a form that means the same when the bus connects, whatever folder the process is in by then. */
  pin?(url: string): string;
}

const BUILT_IN: readonly BuiltIn[] = [
  {
    factory: "nats",
    schemes: ["nats", "tls"],
    peers: ["@nats-io/transport-node@~3.4.0", "@nats-io/jetstream@~3.4.0"],
    server: (url) => firstServer(url, 4222),
  },
  {
    factory: "rabbitmq",
    schemes: ["amqp", "amqps"],
    peers: ["amqplib@~2.4.4"],
    server: (url, scheme) => firstServer(url, scheme === "amqps" ? 5671 : 5672),
  },
  {
    factory: "postgres",
    schemes: ["postgres", "postgresql"],
    peers: ["pg@~8.23.1"],
    server: (url) => serverOf(resolveOptions(url)),
    store: (url) => {
      const options = resolveOptions(url);
      type Pools = typeof import("./transports/postgres/store/default-pool.ts");
      const { schema } = options;
      return storeOn(async () => (await load<Pools>("postgres/store/default-pool")).poolFor(options), { schema });
    },
  },
  {
    factory: "redis",
    schemes: ["redis", "rediss"],
    peers: ["ioredis@^6.2.0"],
    server: (url) => firstServer(url, 6379),
  },
  {
    factory: "sqlite",
    schemes: ["sqlite"],
    peers: ["better-sqlite3@^12.11.1"],
    store: (url) => {
      type Loader = typeof import("./transports/sqlite/client/load.ts");
      return storeAt(async () => (await load<Loader>("sqlite/client/load")).loadClient(), resolveFiles(url));
    },
    pin: (url) => `sqlite:${encodeURIComponent(resolveFiles(url).path)}`,
  },
  {
    factory: "eventStore",
    schemes: ["http", "https"],
    peers: [],
    server: (url, scheme) => firstServer(url, scheme === "https" ? 443 : 80),
  },
];

/** A file has no host, so its URL needs no slashes. */
const SCHEME = /^(sqlite(?=:)|[a-z][a-z\d+.-]*(?=:\/\/))/i;

const IN_A_BUNDLE = "In a bundle, name the transports to choose from, as in fromUrl(url, [postgres, nats]).";

const someFactories: Rule = rule(
  "a list such as [postgres, nats], of the functions themselves and without memory",
  (value) => Array.isArray(value) && value.every((each) => typeof each === "function" && Array.isArray(each.schemes)),
);

/**
 * Picks the transport by the URL's scheme: among `transports`, or else among all of lanebus's, loading only that one's
 * client. A bundler needs the list. `memory://` is always a new `memory()`.
 */
export function fromUrl(url: string, transports?: readonly TransportFactory[]): Transport {
  if (transports !== undefined) checkValue("The transports of fromUrl()", transports, someFactories);
  const scheme = (typeof url === "string" && SCHEME.exec(url)?.[0].toLowerCase()) || "";
  if (scheme === "memory") return memory();
  const choices = transports ?? BUILT_IN;
  const chosen = choices.find(({ schemes }) => schemes.includes(scheme));
  if (chosen) return typeof chosen === "function" ? chosen(url) : onDemand(chosen, scheme, url);
  const known = ["memory", ...choices.flatMap(({ schemes }) => schemes)].map((each) => `${each}://`).join(", ");
  const found = scheme ? `begins with ${scheme}://` : url ? "has no scheme" : "is missing";
  throw invalidOption(`The URL for fromUrl() ${found}. Give one that begins with one of: ${known}`);
}

function onDemand({ factory, peers, server, store, pin }: BuiltIn, scheme: string, url: string): Transport {
  checkInstalled(scheme, peers);
  const pinned = pin?.(url) ?? url;
  return {
    name: scheme,
    server: server?.(url, scheme),
    store: store?.(url),
    async open(settings) {
      const exported = await load<Record<string, TransportFactory>>(`${factory.toLowerCase()}/index`);
      return (exported[factory] as TransportFactory)(pinned).open(settings);
    },
  };
}

function checkInstalled(scheme: string, peers: readonly string[]): void {
  try {
    // Called as a method, webpack would try to follow it.
    const { resolve } = createRequire(import.meta.url);
    for (const peer of peers) resolve(peer.slice(0, peer.lastIndexOf("@")));
  } catch (cause) {
    const message = `A ${scheme}:// URL needs its broker's client. Run: npm install ${peers.join(" ")}`;
    throw new LanebusError("UNSUPPORTED", `${message} (${IN_A_BUNDLE})`, { cause });
  }
}

/** A bundler must not follow this, or it would demand the client of every broker. */
async function load<Module>(name: string): Promise<Module> {
  const path = `./transports/${name}.ts`;
  try {
    return await import(/* webpackIgnore: true */ /* @vite-ignore */ path);
  } catch (cause) {
    throw new LanebusError("UNSUPPORTED", `fromUrl() could not load its transport. ${IN_A_BUNDLE}`, { cause });
  }
}

function firstServer(urls: string, port: number): ServerAddress | undefined {
  const [first = ""] = urls.split(/,(?=[^@]*$|\s*\w+:\/\/)/);
  const url = URL.canParse(first) ? new URL(first) : undefined;
  // An unescaped symbol in a password makes part of the login pass for the host.
  return url && !`${url.pathname}${url.search}${url.hash}`.includes("@") ? serverAt(url.host, port) : undefined;
}
