import { readlinkSync, realpathSync } from "node:fs";
import { dirname, resolve } from "node:path";
import {
  type Body,
  checkOptions,
  checkValue,
  invalidOption,
  type Rule,
  rule,
  secret,
  type Transport,
} from "../../driver.ts";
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

const NO_PATH = /^(:memory:)?$|^(file:|sqlite:|[a-z][a-z\d+.-]+:\/\/)|\0/i;
const MOST_LINKS = 40;

/** better-sqlite3 would trim the spaces, and take a URL for a file's name. Another broker's URL may hold a password. */
export const aPath: Rule = secret(
  rule(
    "the path of a file: no URL, and no space at either end (for no file, use memory())",
    (value) => typeof value === "string" && value === value.trim() && !NO_PATH.test(value),
  ),
);

/** The file that a link leads to, even before it exists. All names of a bus's file must give the same store. */
function behindLinks(path: string): string {
  let file = resolve(path);
  try {
    for (let links = 0; links < MOST_LINKS; links++) file = resolve(realpathSync(dirname(file)), readlinkSync(file));
  } catch {
    // It is no link.
  }
  return file;
}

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
  const path = behindLinks(given.path);
  const store = behindLinks(options.store ?? given.store ?? `${path}-store`);
  if (path === store) throw invalidOption('"store" of sqlite() must be another file than that of the events.');
  return { ...options, path, store };
}
