import type { ConnectionOptions } from "node:tls";
import { aPassword, aTlsSetting, readOptions, refuseBeside } from "../../kit/options.ts";
import { aBoolean, checkValue, integerFrom, invalidOption, type Rules, rule, someText } from "../../support/options.ts";
import { isPgPool } from "./client/internals.ts";
import type { PostgresPool } from "./client/pool.ts";
import { aSchemaName, DEFAULT_SCHEMA } from "./storage/migrate.ts";

export interface PostgresOptions {
  /** `postgres://user:password@host:5432/database`, with any parameters that pg knows, such as `sslmode`. */
  url?: string;
  user?: string;
  password?: string;
  /** True requires TLS, and checks the certificate. An object also gives `ca`, `cert` and `key`. */
  tls?: true | ConnectionOptions;
  /** The size of each of a bus's two pools: for events (default 4), and for its outbox and inbox (default 10). */
  maxConnections?: number;
  /** In place of all the above: a `pg.Pool` that stays yours, and is never closed. Its settings open one more connection. */
  pool?: PostgresPool;
  /** Where the tables are. Default: the URL's `lanebus_schema` parameter, else `lanebus`. */
  schema?: string;
  /** Whether to wake by LISTEN. Default: yes, unless a pooler is in between. Set it for a pooler in session mode. */
  listen?: boolean;
  /** Without LISTEN, the longest that an idle bus waits before it looks for events. Default 500. */
  pollInterval?: number;
}

export interface ResolvedOptions extends Pick<PostgresOptions, "pool" | "listen"> {
  /** For a pool of lanebus's own. Undefined with the user's. */
  readonly dial: { connectionString: string; ssl?: true | ConnectionOptions; max: number } | undefined;
  /** The size of the pool that lanebus opens for the outbox and the inbox. */
  readonly storeConnections: number;
  readonly schema: string;
  readonly pollInterval: number;
}

const RULES: Rules<PostgresOptions> = {
  url: someText,
  user: someText,
  password: { ...aPassword, expected: `${aPassword.expected}. For one that changes, pass a pool` },
  tls: aTlsSetting,
  maxConnections: integerFrom(1),
  pool: rule("a pg.Pool", isPgPool),
  schema: aSchemaName,
  listen: aBoolean,
  pollInterval: integerFrom(25, 1500),
};

const DIALLING_OPTIONS = ["url", "user", "password", "tls", "maxConnections"] as const;

function parseUrl(text: string): URL {
  // pg lets a socket's URL have a user and no host.
  const parsable = text.replace("@/", "@localhost/");
  const url = URL.canParse(parsable) ? new URL(parsable) : undefined;
  // An unescaped "/", "?" or "#" in a password leaves part of it where messages would show it.
  const spilled = url && (url.hash || url.pathname.includes("@") || /^\?[^=]*@/.test(url.search));
  if (url && /^postgres(ql)?:\/\//i.test(text) && !spilled) return url;
  throw invalidOption(
    "The PostgreSQL URL is not valid. Write postgres://user:password@host:5432/database, and percent-encode any symbols in the password.",
  );
}

function dialOptions(options: PostgresOptions): ResolvedOptions["dial"] {
  const { url = process.env.DATABASE_URL, user, password, tls, maxConnections = 4 } = options;
  if (!url) throw invalidOption("postgres() has no address. Pass a URL or a pool, or set DATABASE_URL.");
  const clash = [...parseUrl(url).searchParams.keys()].find((name) => name.startsWith("ssl"));
  // pg would let the URL win, without a word.
  if (tls && clash) throw invalidOption(`postgres() takes "tls" or "${clash}" in the URL, not both.`);
  const login = Object.entries({ user, password }).flatMap(([name, value]) =>
    value === undefined ? [] : `${name}=${encodeURIComponent(value)}`,
  );
  const connectionString = login.length > 0 ? `${url}${url.includes("?") ? "&" : "?"}${login.join("&")}` : url;
  return { connectionString, ...(tls && { ssl: tls }), max: maxConnections };
}

/** Not `schema`: Prisma's URLs have that, for the application's own tables. */
const SCHEMA_PARAMETER = "lanebus_schema";

function schemaOf({ schema }: PostgresOptions, url: string | undefined): string {
  const inUrl = url === undefined ? null : parseUrl(url).searchParams.get(SCHEMA_PARAMETER);
  if (inUrl === null) return schema ?? DEFAULT_SCHEMA;
  checkValue(`"${SCHEMA_PARAMETER}" in the PostgreSQL URL`, inUrl, aSchemaName);
  if (schema === undefined || schema === inUrl) return inUrl;
  throw invalidOption(`postgres() has schema "${schema}", and its URL has ${SCHEMA_PARAMETER}=${inUrl}. Remove one.`);
}

export function resolveOptions(urlOrOptions: string | PostgresOptions = {}): ResolvedOptions {
  if (RULES.pool.accepts(urlOrOptions))
    throw invalidOption("postgres() takes a pool as an option: postgres({ pool }).");
  const options = readOptions("postgres()", urlOrOptions, RULES);
  const { pool, listen, pollInterval = 500, maxConnections: storeConnections = 10 } = options;
  refuseBeside("postgres()", options, "pool", DIALLING_OPTIONS);
  const dial = pool ? undefined : dialOptions(options);
  return { pool, schema: schemaOf(options, dial?.connectionString), listen, pollInterval, storeConnections, dial };
}
