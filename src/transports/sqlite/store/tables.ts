import { checkFormat, unknownNamespace } from "../../../driver.ts";
import type { Database } from "../client/database.ts";
import { refusedFile } from "../client/errors.ts";
import { APPLICATION_ID } from "../storage/tables.ts";

const FORMAT = 1;

/** Each has the column `namespace`. The file may hold the user's tables too, so all begin with `lanebus_`. */
export const TABLES = ["outbox", "relays", "dedupes", "inbox", "groups", "sagas", "timers", "fences", "schedules"].map(
  (name) => `lanebus_${name}`,
);

/** Keys are stored as JSON, which keeps apart two that are not valid Unicode. */
const SCHEMA = `
  CREATE TABLE lanebus_format (format INTEGER NOT NULL, refusals INTEGER NOT NULL) STRICT;
  INSERT INTO lanebus_format VALUES (${FORMAT}, 0);
  CREATE TABLE lanebus_outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, target TEXT NOT NULL, place INTEGER,
    due INTEGER NOT NULL, refusal_number INTEGER, refusal TEXT, lane TEXT, type TEXT, key TEXT, recipient TEXT,
    token TEXT, body TEXT
  ) STRICT;
  CREATE INDEX lanebus_outbox_by_place ON lanebus_outbox (namespace, target, place) WHERE place IS NOT NULL;
  CREATE INDEX lanebus_outbox_by_lane ON lanebus_outbox (namespace, target, lane, place) WHERE place IS NOT NULL;
  CREATE INDEX lanebus_outbox_waiting ON lanebus_outbox (namespace, target, due) WHERE place IS NULL AND refusal IS NULL;
  CREATE INDEX lanebus_outbox_refused ON lanebus_outbox (namespace) WHERE refusal IS NOT NULL;
  CREATE TABLE lanebus_relays (
    namespace TEXT NOT NULL, target TEXT NOT NULL, holder TEXT NOT NULL, presence TEXT, terms TEXT NOT NULL,
    expires INTEGER, UNIQUE (namespace, target)
  ) STRICT;
  CREATE TABLE lanebus_dedupes (
    namespace TEXT NOT NULL, name TEXT NOT NULL, id TEXT NOT NULL, expires REAL NOT NULL, UNIQUE (namespace, name)
  ) STRICT;
  CREATE INDEX lanebus_dedupes_by_expiry ON lanebus_dedupes (namespace, expires);
  CREATE TABLE lanebus_groups (
    namespace TEXT NOT NULL, group_name TEXT NOT NULL, incarnation TEXT NOT NULL,
    UNIQUE (namespace, group_name, incarnation)
  ) STRICT;
  CREATE TABLE lanebus_inbox (
    namespace TEXT NOT NULL, group_name TEXT NOT NULL, event TEXT NOT NULL, expires REAL NOT NULL,
    UNIQUE (namespace, group_name, event)
  ) STRICT;
  CREATE INDEX lanebus_inbox_by_expiry ON lanebus_inbox (namespace, expires);
  CREATE TABLE lanebus_sagas (
    namespace TEXT NOT NULL, group_name TEXT NOT NULL, key TEXT NOT NULL, version TEXT NOT NULL, state TEXT,
    UNIQUE (namespace, group_name, key)
  ) STRICT;
  CREATE TABLE lanebus_timers (
    namespace TEXT NOT NULL, group_name TEXT NOT NULL, key TEXT NOT NULL, name TEXT NOT NULL, id TEXT NOT NULL,
    due INTEGER NOT NULL, send_at INTEGER, first_sent_at INTEGER, type TEXT NOT NULL, body TEXT NOT NULL,
    UNIQUE (namespace, group_name, key, name)
  ) STRICT;
  CREATE INDEX lanebus_timers_by_time ON lanebus_timers (namespace, group_name, send_at, due, name);
  CREATE TABLE lanebus_fences (
    namespace TEXT NOT NULL, group_name TEXT NOT NULL, partition INTEGER NOT NULL, holder TEXT NOT NULL,
    UNIQUE (namespace, group_name, partition)
  ) STRICT;
  CREATE TABLE lanebus_schedules (
    namespace TEXT NOT NULL, name TEXT NOT NULL, version TEXT NOT NULL, schedule TEXT NOT NULL, UNIQUE (namespace, name)
  ) STRICT`;

export async function install(database: Database, namespace: string, mustExist: boolean): Promise<void> {
  const sql = database.in(namespace);
  const isInstalled = (): boolean => {
    // A handler's transaction would hold up every heartbeat and publish.
    if (sql.value("SELECT * FROM pragma_application_id") === APPLICATION_ID)
      throw refusedFile(database.path, "holds a bus's events, and a store needs a file of its own");
    if (!sql.value("SELECT 1 FROM sqlite_schema WHERE name = 'lanebus_format'")) return false;
    checkFormat(namespace, sql.value("SELECT format FROM lanebus_format") ?? FORMAT, FORMAT);
    return true;
  };
  const wasInstalled = await database.read(isInstalled);
  if (mustExist && !wasInstalled) throw unknownNamespace(namespace);
  await database.useWal();
  if (!wasInstalled) await database.write(() => isInstalled() || database.handle.exec(SCHEMA));
}
