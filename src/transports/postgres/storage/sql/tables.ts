/** For tables whose few rows change all the time: room for updates in place, and a vacuum whatever their size. */
const HOT = "WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000)";

export function tables(schema: string): string {
  return `
-- Route 0 is the shared one, and route n + 1 is partition n.
CREATE TABLE ${schema}.events (
  position bigint NOT NULL,
  due_at timestamptz NOT NULL,
  route integer NOT NULL,
  namespace text COLLATE "C" NOT NULL,
  type text NOT NULL,
  recipient text,
  note text,
  body bytea NOT NULL,
  PRIMARY KEY (namespace, route, position)
) WITH (autovacuum_vacuum_scale_factor = 0.05);

-- How far retention has deleted each route.
CREATE TABLE ${schema}.trims (
  namespace text COLLATE "C",
  route integer,
  position bigint NOT NULL,
  PRIMARY KEY (namespace, route)
) ${HOT};

CREATE TABLE ${schema}.delayed (
  id bigint GENERATED ALWAYS AS IDENTITY,
  due_at timestamptz NOT NULL,
  route integer NOT NULL,
  namespace text COLLATE "C" NOT NULL,
  type text NOT NULL,
  recipient text,
  note text,
  body bytea NOT NULL,
  PRIMARY KEY (namespace, due_at, id)
) WITH (autovacuum_vacuum_scale_factor = 0.05);

-- Groups, leases and checkpoints, as JSON.
CREATE TABLE ${schema}.ledger (
  namespace text COLLATE "C",
  key text COLLATE "C",
  revision bigint GENERATED ALWAYS AS IDENTITY,
  value text NOT NULL,
  PRIMARY KEY (namespace, key)
) ${HOT};

-- The groups whose instances compete for events. They take turns by locking the row.
CREATE TABLE ${schema}.queues (
  namespace text COLLATE "C",
  group_name text COLLATE "C",
  PRIMARY KEY (namespace, group_name)
);

-- One row for each queue: how far it has given out each route. A long transaction keeps the row's old versions, so
-- each change raises the turn, and the index finds the newest without passing the rest.
CREATE TABLE ${schema}.cursors (
  namespace text COLLATE "C",
  group_name text COLLATE "C",
  turn bigint,
  positions bigint[] NOT NULL,
  PRIMARY KEY (namespace, group_name, turn),
  FOREIGN KEY (namespace, group_name) REFERENCES ${schema}.queues ON DELETE CASCADE
) ${HOT};

-- Events that were given out together, less those that have been acked.
CREATE TABLE ${schema}.claims (
  namespace text COLLATE "C",
  group_name text COLLATE "C",
  holder text COLLATE "C",
  id bigint,
  route integer NOT NULL,
  positions bigint[] NOT NULL,
  -- Null the first time that they are given out; then, how often their holders have vanished.
  lapses integer,
  expires_at timestamptz NOT NULL,
  PRIMARY KEY (namespace, group_name, holder, id),
  FOREIGN KEY (namespace, group_name) REFERENCES ${schema}.queues ON DELETE CASCADE
) ${HOT};
ALTER TABLE ${schema}.claims ALTER positions SET STORAGE EXTERNAL;

CREATE TABLE ${schema}.dead_letters (
  namespace text COLLATE "C",
  group_name text COLLATE "C",
  id bigint GENERATED ALWAYS AS IDENTITY,
  note text NOT NULL,
  body bytea NOT NULL,
  PRIMARY KEY (namespace, group_name, id)
);

CREATE TYPE ${schema}.delivery AS (
  tag bigint, lapses integer, route integer, position bigint, type text, recipient text, note text,
  due_at double precision, body text
);`;
}
