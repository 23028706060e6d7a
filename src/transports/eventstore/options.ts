import type { ConnectionOptions } from "node:tls";
import { aPassword, type Login, readOptions, readUrl } from "../../kit/options.ts";
import {
  aBoolean,
  anObject,
  integerFrom,
  invalidOption,
  isRecord,
  type Rules,
  rule,
  secret,
  someText,
} from "../../support/options.ts";

export interface EventStoreOptions {
  /** `http://` or `https://`, with `user:password@` and a proxy's path prefix if need be. */
  url?: string;
  user?: string;
  password?: string;
  /** For an `https://` URL: `ca`, `cert`, `key` and the other options of `tls.connect`. */
  tls?: ConnectionOptions;
  /** Subscription names, by group. Default: the group's name; outside the default namespace, `group@namespace`. */
  subscriptions?: Record<string, string>;
  /** For subscriptions that lanebus creates. Default 60,000, or twice the group's `timeout` if that is longer. */
  messageTimeout?: number;
  /** For subscriptions that lanebus creates. Default 100. */
  maxRetryCount?: number;
  /** The longest pause between two reads of an empty subscription. Default 250. */
  pollInterval?: number;
  /** How long the server may be silent during a request. Default 5,000. */
  requestTimeout?: number;
  /** With false, lanebus writes no stream, and so has no `key` and no `deadLetters()`. Default: if the server allows. */
  records?: boolean;
}

export interface ResolvedOptions extends Omit<EventStoreOptions, "url" | "user" | "password"> {
  /** It holds no credentials. */
  readonly url: URL;
  readonly authorization: string | undefined;
  readonly pollInterval: number;
  readonly requestTimeout: number;
}

/** The server's settings are 32-bit integers. */
export const LARGEST_SETTING: number = 2 ** 31 - 1;

const RULES: Rules<EventStoreOptions> = {
  url: someText,
  user: someText,
  password: aPassword,
  tls: secret(anObject),
  subscriptions: rule(
    "an object of names",
    (value) => isRecord(value) && Object.values(value).every((name) => someText.accepts(name)),
  ),
  messageTimeout: integerFrom(1, LARGEST_SETTING),
  maxRetryCount: integerFrom(1, LARGEST_SETTING),
  pollInterval: integerFrom(1, 60_000),
  requestTimeout: integerFrom(1, 600_000),
  records: aBoolean,
};

function parseUrl(text: string): Login & { url: URL } {
  const address = readUrl(text, (url, login) => {
    const whole = !url.search && !url.hash && !url.pathname.includes("@");
    return whole && /^https?:$/.test(url.protocol) ? { ...login, url: new URL(url.origin + url.pathname) } : undefined;
  });
  if (address) return address;
  throw invalidOption(
    "The Event Store URL is not valid. Write http://host:2113 or https://user:password@host:2113, and percent-encode any symbols in the password.",
  );
}

export function resolveOptions(urlOrOptions: string | EventStoreOptions = {}): ResolvedOptions {
  const options = readOptions("eventStore()", urlOrOptions, RULES);
  const text = options.url ?? process.env.EVENT_STORE_URL;
  if (!text) throw invalidOption("eventStore() has no address. Pass a URL, or set EVENT_STORE_URL.");
  const address = parseUrl(text);
  const { user = address.user, password = address.password, ...rest } = options;
  if (password && !user) throw invalidOption(`"password" of eventStore() needs a user.`);
  if (rest.tls && address.url.protocol !== "https:")
    throw invalidOption(`"tls" of eventStore() needs an https:// URL.`);
  return {
    ...rest,
    url: address.url,
    authorization: user ? `Basic ${Buffer.from(`${user}:${password}`).toString("base64")}` : undefined,
    pollInterval: rest.pollInterval ?? 250,
    requestTimeout: rest.requestTimeout ?? 5000,
  };
}
