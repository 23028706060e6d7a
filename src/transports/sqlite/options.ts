import { resolve } from "node:path";
import { type Body, checkOptions, checkValue, invalidOption, type Rule, rule, type Transport } from "../../driver.ts";
import { type SqliteStore, type SqliteStoreOptions, STORE_RULES } from "./store/options.ts";

export interface SqliteOptions extends SqliteStoreOptions {
  /** The file of the outbox, the inbox, sagas and schedules, which may hold your tables too. Default: `<path>-store`. */
  store?: string;
}

export interface SqliteTransport extends Transport {
  readonly store: SqliteStore;
}

/** A handler's `ctx.raw`: the event's row. */
export interface SqliteMessage {
  readonly route: number;
  readonly position: number;
  readonly type: string;
  readonly body: Body;
}

/** Paths are absolute, so that a later `chdir` does not move them. */
export interface ResolvedOptions extends SqliteStoreOptions {
  readonly path: string;
  readonly store: string;
}

/** better-sqlite3 would trim the spaces, and open another file than the one that was named. */
export const aPath: Rule = rule(
  "the path of a file, with no space at either end (for no file, use memory())",
  (value) => typeof value === "string" && value === value.trim() && !/^(:memory:)?$|\0/.test(value),
);

function readUrl(url: string): { path: string; store?: string | undefined } {
  const [, path = "", query] = /^sqlite:(?:\/\/)?([^?]*)(?:\?(.*))?$/is.exec(url) ?? [];
  const parameters = Object.fromEntries(new URLSearchParams(query?.replaceAll("+", "%2B")));
  checkOptions("The SQLite URL", parameters as { store?: string }, { store: aPath });
  try {
    return { path: decodeURIComponent(path), ...parameters };
  } catch {
    throw invalidOption('The SQLite URL is not valid. Write a "%" in its path as "%25".');
  }
}

export function resolveOptions(pathOrUrl: string, options: SqliteOptions = {}): ResolvedOptions {
  checkOptions("sqlite()", options, { store: aPath, ...STORE_RULES });
  const given = /^sqlite:/i.test(pathOrUrl) ? readUrl(pathOrUrl) : { path: pathOrUrl };
  checkValue("The file of sqlite()", given.path, aPath);
  if (given.store && options.store) throw invalidOption('sqlite() takes "store" as an option or in its URL, not both.');
  const [path, store] = [resolve(given.path), resolve(options.store ?? given.store ?? `${given.path}-store`)];
  if (path === store) throw invalidOption('"store" of sqlite() must be another file than that of the events.');
  return { ...options, path, store };
}
