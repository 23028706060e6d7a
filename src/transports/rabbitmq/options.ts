import type { ConnectionOptions } from "node:tls";
import type { ChannelModel, Options, RecoveringChannelModel, SocketOptions } from "amqplib";
import { aPassword, aTlsSetting, readOptions, readUrl, refuseBeside, someUrls } from "../../kit/options.ts";
import { LEASE_TIME } from "../../port/transport.ts";
import {
  durationFrom,
  integerFrom,
  invalidOption,
  isRecord,
  type Rules,
  rule,
  secret,
  someText,
} from "../../support/options.ts";

/** What amqplib's `connect` resolves to, with or without its `recovery` option. */
export type AmqpConnection = ChannelModel | RecoveringChannelModel;

export interface RabbitMQOptions {
  /** `amqp://` or `amqps://`, then `user:password@host:port/vhost`. A cluster's: an array, or with commas. */
  url?: string | readonly string[];
  user?: string;
  password?: string;
  vhost?: string;
  /** True requires TLS. An object also gives `ca`, `cert`, `key` and the rest of Node's TLS options. */
  tls?: true | ConnectionOptions;
  /** Another way to log in, such as amqplib's `credentials.external()` for a client certificate. */
  credentials?: SocketOptions["credentials"];
  /** In place of all the above: a connection that stays yours, and is never closed. */
  connection?: AmqpConnection;
  /** The broker's `consumer_timeout`, if you changed it. A handler may take a third of it. Default 1,800,000. */
  consumerTimeout?: number;
  /** For a broker that closes a connection which holds more unacked messages. Permanent, as `partitions` is. */
  maxUnacked?: number;
  /** For a broker whose policy deletes queues that are unused for this long. The bus then keeps its own in use. */
  queueExpiry?: number;
}

export interface BrokerNode {
  /** Holds no credentials. */
  readonly label: string;
  readonly address: Options.Connect;
  readonly socket: SocketOptions;
}

export interface ResolvedOptions {
  readonly nodes: readonly BrokerNode[];
  readonly connection: AmqpConnection | undefined;
  /** How long a delivery may wait for its turn, and again how long its handler may run. */
  readonly holdTime: number;
  /** How often each level of the delays is probed, and a group's queues are looked for. */
  readonly checkInterval: number;
  readonly maxUnacked: number | undefined;
  readonly queueExpiry: number | undefined;
}

/** In seconds. The broker drops a silent client after two or three of them. */
export const HEARTBEAT: number = LEASE_TIME / 2000;
const CONSUMER_TIMEOUT = 30 * 60_000;
const CHECK_INTERVAL = 15_000;

const RULES: Rules<RabbitMQOptions> = {
  url: someUrls,
  user: someText,
  password: aPassword,
  vhost: someText,
  tls: aTlsSetting,
  credentials: secret(rule("amqplib credentials", (value) => isRecord(value) && typeof value.response === "function")),
  connection: rule("an amqplib connection", (value) => isRecord(value) && typeof value.createChannel === "function"),
  consumerTimeout: durationFrom(1000),
  maxUnacked: integerFrom(100),
  queueExpiry: durationFrom(1000),
};

const DIALLING_OPTIONS = ["url", "user", "password", "vhost", "tls", "credentials"] as const;
const URL_PARAMETERS = ["heartbeat", "channelMax", "frameMax"];

function parseUrl(text: string): Options.Connect {
  const address = readUrl(text, (url, { user, password }) => {
    const parameters = [...url.searchParams];
    const whole = url.hostname && !url.hash && /^(\/[^/@]*)?$/.test(url.pathname);
    const known = parameters.every(([name, value]) => URL_PARAMETERS.includes(name) && /^\d+$/.test(value));
    if (!whole || !known || !/^amqps?:$/.test(url.protocol)) return undefined;
    return {
      protocol: url.protocol.slice(0, -1),
      hostname: url.hostname.replace(/^\[|\]$/g, ""),
      port: Number(url.port),
      ...(user && { username: user, password }),
      vhost: decodeURIComponent(url.pathname.slice(1)) || "/",
      heartbeat: HEARTBEAT,
      ...Object.fromEntries(parameters.map(([name, value]) => [name, Number(value)])),
    };
  });
  if (address) return address;
  throw invalidOption(
    `The RabbitMQ URL is not valid. Write amqp://user:password@host:5672/vhost or amqps://…, and percent-encode any symbols in the password or the vhost. Its query takes: ${URL_PARAMETERS.join(", ")}.`,
  );
}

function nodeOf(url: string, { user, password, vhost, tls, credentials }: RabbitMQOptions): BrokerNode {
  const parsed = parseUrl(url.trim());
  const protocol = tls ? "amqps" : parsed.protocol;
  const port = parsed.port || (protocol === "amqps" ? 5671 : 5672);
  const host = vhost ?? (parsed.vhost as string);
  return {
    label: `${parsed.hostname}:${port} (vhost "${host}")`,
    address: {
      ...parsed,
      ...(user && { username: user, password: password ?? parsed.password }),
      protocol,
      port,
      vhost: encodeURIComponent(host),
    },
    socket: { ...(tls === true ? {} : tls), credentials },
  };
}

function nodesOf(options: RabbitMQOptions): BrokerNode[] {
  const url = options.url ?? process.env.AMQP_URL;
  if (!url) throw invalidOption("rabbitmq() has no address. Pass a URL, or set AMQP_URL.");
  return (typeof url === "string" ? url.split(/,(?=\s*amqps?:\/\/)/) : url).map((each) => nodeOf(each, options));
}

export function resolveOptions(urlOrOptions: string | RabbitMQOptions = {}): ResolvedOptions {
  const options = readOptions("rabbitmq()", urlOrOptions, RULES);
  const { connection, maxUnacked, queueExpiry, consumerTimeout = CONSUMER_TIMEOUT } = options;
  refuseBeside("rabbitmq()", options, "connection", DIALLING_OPTIONS);
  if (options.password && !options.user) throw invalidOption(`"password" of rabbitmq() needs a user.`);
  const nodes = connection ? [] : nodesOf(options);
  const holdTime = Math.floor(consumerTimeout / 3);
  return { connection, nodes, holdTime, checkInterval: CHECK_INTERVAL, maxUnacked, queueExpiry };
}
