import { checkFormat, type OpenSettings, unknownNamespace } from "../../../driver.ts";
import type { Database } from "../client/database.ts";
import { refusedFile } from "../client/errors.ts";

/** "lane", in the file's header. */
export const APPLICATION_ID = 0x6c616e65;
const FORMAT = 1;

/** Each has the column `namespace`. The state store comes last, as it must when a namespace is deleted. */
export const TABLES = ["events", "delayed", "claims", "queues", "dead_letters", "pages", "news", "records"];

/** With AUTOINCREMENT no id is given out twice, even after its row is deleted. */
const SCHEMA = `
  CREATE TABLE events (
    position INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, route INTEGER NOT NULL,
    time INTEGER NOT NULL, type TEXT NOT NULL, recipient TEXT, note TEXT, body ANY NOT NULL
  ) STRICT;
  CREATE INDEX events_by_route ON events (namespace, route);
  CREATE TABLE delayed (
    id INTEGER PRIMARY KEY, namespace TEXT NOT NULL, route INTEGER NOT NULL,
    time INTEGER NOT NULL, type TEXT NOT NULL, recipient TEXT, note TEXT, body ANY NOT NULL
  ) STRICT;
  CREATE INDEX delayed_by_time ON delayed (namespace, time);
  CREATE INDEX delayed_by_recipient ON delayed (namespace, recipient) WHERE recipient IS NOT NULL;
  CREATE TABLE queues (
    namespace TEXT NOT NULL, group_name TEXT NOT NULL, positions TEXT NOT NULL, UNIQUE (namespace, group_name)
  ) STRICT;
  CREATE TABLE claims (
    id INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, group_name TEXT NOT NULL, route INTEGER NOT NULL,
    reader TEXT, presence TEXT NOT NULL, expires INTEGER NOT NULL, lapses INTEGER NOT NULL, positions TEXT NOT NULL
  ) STRICT;
  CREATE INDEX claims_by_group ON claims (namespace, group_name);
  CREATE TABLE dead_letters (
    id INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, group_name TEXT NOT NULL,
    note TEXT NOT NULL, body ANY NOT NULL
  ) STRICT;
  CREATE INDEX dead_letters_by_group ON dead_letters (namespace, group_name);
  CREATE TABLE pages (namespace TEXT NOT NULL, name TEXT NOT NULL, text TEXT NOT NULL, UNIQUE (namespace, name)) STRICT;
  CREATE TABLE news (
    id INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, topic TEXT NOT NULL, UNIQUE (namespace, topic)
  ) STRICT;
  CREATE TABLE records (
    revision INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL,
    UNIQUE (namespace, key)
  ) STRICT;
  PRAGMA application_id = ${APPLICATION_ID};
  PRAGMA user_version = ${FORMAT}`;

/** Writes nothing until it knows that the file is empty, or lanebus's. */
export async function install(database: Database, { namespace, mustExist }: OpenSettings): Promise<void> {
  const isInstalled = (): boolean => {
    const text = `SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
      FROM pragma_application_id, pragma_user_version`;
    const [id, format, objects] = database.in(namespace).get(text) as [number, number, number];
    if (id === APPLICATION_ID) checkFormat(namespace, format, FORMAT);
    else if (id || format || objects) throw refusedFile(database.path, "is a database, but not a bus's");
    return id === APPLICATION_ID;
  };
  const wasInstalled = await database.read(isInstalled);
  if (mustExist && !wasInstalled) throw unknownNamespace(namespace);
  await database.useWal();
  if (!wasInstalled) await database.write(() => isInstalled() || database.handle.exec(SCHEMA));
}
