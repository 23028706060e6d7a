import {
  type Authenticator,
  type ConnectionOptions,
  credsAuthenticator,
  type NatsConnection,
} from "@nats-io/transport-node";
import type { LanebusError } from "../../errors.ts";
import { aPassword, aTlsSetting, readOptions, readUrl, refuseBeside, someUrls } from "../../kit/options.ts";
import { describe } from "../../support/describe.ts";
import {
  aFunction,
  either,
  integerFrom,
  invalidOption,
  isRecord,
  type Rules,
  rule,
  secret,
  someText,
} from "../../support/options.ts";

export interface NatsOptions {
  /** `nats://` or `tls://`, with `user:password@` or `token@` if need be. A cluster's: an array, or with commas. */
  url?: string | readonly string[];
  user?: string;
  password?: string;
  token?: string;
  /** The contents of a `.creds` file. */
  credentials?: string | Uint8Array;
  /** Any of the client's authenticators, such as `nkeyAuthenticator(seed)`. */
  authenticator?: ConnectionOptions["authenticator"];
  /** True requires TLS. An object also gives `ca`, `cert` and `key`, or `caFile`, `certFile` and `keyFile`. */
  tls?: true | NonNullable<ConnectionOptions["tls"]>;
  /** For accounts that may subscribe only under their own prefix. Default `_INBOX`. */
  inboxPrefix?: string;
  /** In place of all the above: a connection that stays yours, and is never closed. */
  connection?: NatsConnection;
  /** Copies of each stream. Default: what the streams have; for new ones, 3 on a cluster and otherwise 1. Never lowered. */
  replicas?: number;
  /** The most that the event stream may hold. When it is full, publishes are refused. Default: no limit. Never lowered. */
  maxBytes?: number;
  /** The JetStream domain, behind a leaf node. */
  domain?: string;
}

export interface ResolvedOptions
  extends Pick<NatsOptions, "connection" | "replicas" | "maxBytes" | "domain" | "inboxPrefix"> {
  /** Its `servers` hold no credentials. */
  readonly client: ConnectionOptions;
}

const RULES: Rules<NatsOptions> = {
  url: someUrls,
  user: someText,
  password: aPassword,
  token: aPassword,
  credentials: secret(
    either(
      someText,
      rule("bytes", (value) => value instanceof Uint8Array),
    ),
  ),
  authenticator: secret(either(aFunction, rule("an array of them", Array.isArray))),
  tls: aTlsSetting,
  inboxPrefix: someText,
  connection: rule("a NATS connection", (value) => isRecord(value) && typeof value.subscribe === "function"),
  replicas: integerFrom(1, 5),
  maxBytes: integerFrom(1),
  domain: someText,
};

const DIALLING_OPTIONS = ["url", "user", "password", "token", "credentials", "authenticator", "tls"] as const;

interface ServerAddress {
  readonly host: string;
  readonly tls: boolean;
  readonly login: Pick<ConnectionOptions, "user" | "pass" | "token">;
}

function parseAddress(text: string): ServerAddress {
  const address = readUrl(text.includes("://") ? text : `nats://${text}`, (url, { user, password: pass }) => {
    const isBare = url.host && /^\/?$/.test(url.pathname + url.search + url.hash);
    if (!isBare || !/^(nats|tls):$/.test(url.protocol)) return undefined;
    return { host: url.host, tls: url.protocol === "tls:", login: pass ? { user, pass } : user ? { token: user } : {} };
  });
  if (!address) throw invalidUrl(text);
  return address;
}

function invalidUrl(text: string): LanebusError {
  const scheme = /^\w+:\/\//.exec(text)?.[0];
  return invalidOption(
    `The NATS URL${scheme ? ` that begins ${describe(scheme)}` : ""} is not valid. Write nats://host:4222 or tls://user:password@host:4222, and percent-encode any symbols in the password.`,
  );
}

/** A comma before the first "@" may be part of a password, half of which would pass for a host and a port. */
function splitList(urls: string): string[] {
  const parts = urls.split(",");
  const inPassword = urls.includes("://") && parts.some((part) => part.includes("@") && !part.includes("://"));
  if (inPassword) throw invalidUrl(urls);
  return parts;
}

function readCredentials(contents: string | Uint8Array): Authenticator {
  const authenticator = credsAuthenticator(Buffer.from(contents));
  try {
    authenticator("nonce");
    return authenticator;
  } catch {
    throw invalidOption(`"credentials" of nats() must be the contents of a .creds file, with its JWT and its seed.`);
  }
}

function clientOptions(options: NatsOptions): ConnectionOptions {
  const url = options.url ?? process.env.NATS_URL;
  if (!url) throw invalidOption("nats() has no address. Pass a URL, or set NATS_URL.");
  const addresses = (typeof url === "string" ? splitList(url) : url).map((each) => parseAddress(each.trim()));
  const { user, password: pass, token, credentials, tls } = options;
  const fromCredentials = credentials === undefined ? [] : [readCredentials(credentials)];
  return {
    servers: addresses.map(({ host }) => host),
    ...(user || token ? { user, pass, token } : Object.assign({}, ...addresses.map(({ login }) => login))),
    authenticator: [...fromCredentials, ...[options.authenticator ?? []].flat()],
    tls: typeof tls === "object" ? tls : tls || addresses.some((address) => address.tls) ? {} : undefined,
    inboxPrefix: options.inboxPrefix,
  };
}

export function resolveOptions(urlOrOptions: string | NatsOptions = {}): ResolvedOptions {
  const options = readOptions("nats()", urlOrOptions, RULES);
  const { connection, replicas, maxBytes, domain, inboxPrefix } = options;
  refuseBeside("nats()", options, "connection", DIALLING_OPTIONS);
  if (options.password && !options.user) throw invalidOption(`"password" of nats() needs a user.`);
  if (options.user && options.token) throw invalidOption("nats() takes a user or a token, not both.");
  return { connection, replicas, maxBytes, domain, inboxPrefix, client: connection ? {} : clientOptions(options) };
}
