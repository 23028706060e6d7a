import type { ConnectionOptions } from "node:tls";
import { type RedisOptions as ClientOptions, type Cluster, Redis } from "ioredis";
import * as kit from "../../driver.ts";

export interface RedisOptions {
  /** `redis://user:password@host:6379/0`, or `rediss://` for TLS. Commas part the nodes of a cluster, or sentinels. */
  url?: string;
  user?: string;
  password?: string;
  /** True requires TLS, and checks the certificate. An object also gives `ca`, `cert` and `key`. */
  tls?: true | ConnectionOptions;
  /** In place of all the above: an ioredis client that stays yours. Its settings open the bus's own connections. */
  client?: Redis | Cluster;
  /** Accepts a server that forgets confirmed events when it restarts. Default: the URL's `volatile`, else false. */
  volatile?: boolean;
  /** How many replicas must have an event before it is confirmed. Default: the URL's `replicas`, else 0. */
  replicas?: number;
}

/** Makes a client for one server, or for the master that sentinels name. */
export type Target = (overrides: ClientOptions) => Redis;

export interface ResolvedOptions extends Pick<RedisOptions, "volatile" | "replicas"> {
  readonly keyPrefix: string;
  readonly server: kit.ServerAddress | undefined;
  targets(): Promise<Target[]>;
}

const RULES: kit.Rules<RedisOptions> = {
  url: kit.secret(kit.someText),
  user: kit.someText,
  password: kit.aPassword,
  tls: kit.aTlsSetting,
  client: kit.secret(kit.rule("a Redis or Cluster of ioredis", (value) => Object(value).callBuffer !== undefined)),
  volatile: kit.aBoolean,
  replicas: kit.integerFrom(0),
};
const HOSTS = /^(rediss?:\/\/(?:[^/?#]*@)?)([^/?#,]+(?:,[^/?#,]+)*)([/?#].*)?$/is;
const PARAMETER = /^(volatile=(true|false)|replicas=\d+|sentinel(Password)?=.+)$/;

function fromClient(client: Redis | Cluster): ResolvedOptions {
  const { keyPrefix = "", host, port = 6379, sentinels } = client.options as ClientOptions;
  const targets = async (): Promise<Target[]> => {
    if ("nodes" in client && client.nodes().length === 0) await kit.endsWithin(5000, client.ping());
    return ("nodes" in client ? client.nodes() : [client]).map((node) => (overrides) => node.duplicate(overrides));
  };
  return { keyPrefix, targets, server: host && !sentinels ? { address: host, port } : undefined };
}

function fromUrl(text: string, options: RedisOptions): ResolvedOptions | undefined {
  const [, start, hosts = "", rest = ""] = HOSTS.exec(text) ?? [];
  return kit.readUrl(`${start}host${rest}`, ({ protocol, pathname, searchParams: query, hash }, login) => {
    if (hash || !/^\/?\d*$/.test(pathname) || ![...query].every((pair) => PARAMETER.test(pair.join("=")))) return;
    const { sentinel: name, sentinelPassword, volatile, replicas = 0 } = Object.fromEntries(query);
    const serverOf = (host: string) => kit.serverAt(new URL(`redis://${host}`).host, name ? 26_379 : 6379) ?? [];
    const servers = hosts.split(",").flatMap(serverOf);
    const nodes = servers.map(({ address: host, port }) => ({ host, port }));
    const tls = typeof options.tls === "object" ? options.tls : options.tls || protocol === "rediss:" ? {} : undefined;
    const { user: username = login.user, password = login.password } = options;
    const common = { username, password, tls, db: Number(pathname.slice(1)) };
    const group = { name, sentinels: nodes, sentinelPassword, sentinelTLS: tls, enableTLSForSentinelMode: !!tls };
    const dial =
      (place: object): Target =>
      (overrides) =>
        new Redis({ ...common, ...place, ...overrides } as object);
    const targets = async (): Promise<Target[]> => (name ? [group] : nodes).map(dial);
    return { volatile: volatile === "true", replicas: Number(replicas), keyPrefix: "", server: servers[0], targets };
  });
}

export function resolveOptions(urlOrOptions: string | RedisOptions = {}): ResolvedOptions {
  if (RULES.client.accepts(urlOrOptions)) throw kit.invalidOption("Give a client as an option: redis({ client }).");
  const options = kit.readOptions("redis()", urlOrOptions, RULES);
  kit.refuseBeside("redis()", options, "client", ["url", "user", "password", "tls"]);
  const { client, url = process.env.REDIS_URL ?? "" } = options;
  if (!client && !url) throw kit.invalidOption("redis() has no address. Pass a URL or a client, or set REDIS_URL.");
  const found = client ? fromClient(client) : fromUrl(url, options);
  const { volatile = found?.volatile ?? false, replicas = found?.replicas ?? 0 } = options;
  if (found) return { ...found, volatile, replicas };
  throw kit.invalidOption(
    "The Redis URL is not valid. Write redis://user:password@host:6379/0, and percent-encode any symbols in the password. Its parameters are volatile=true, replicas, sentinel and sentinelPassword.",
  );
}
