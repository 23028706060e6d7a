import type { MigrationSet } from "../storage/migrate.ts";
import { dedupeTable } from "./dedupe.ts";
import { inboxEvents } from "./inbox-table.ts";
import { sagaTables } from "./saga-tables.ts";
import { scheduleTable } from "./schedule-table.ts";

export const STORE_MIGRATIONS: MigrationSet = {
  name: "store",
  steps: [
    {
      breaking: true,
      sql: (schema) => `
-- A row with no body is a reservation. Keys and bodies are bytes, since text cannot hold U+0000.
CREATE TABLE ${schema}.outbox (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  namespace text NOT NULL,
  target text NOT NULL,
  type text,
  key bytea,
  recipient text,
  token text,
  body bytea,
  delayed boolean NOT NULL DEFAULT false,
  due_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  refused_at timestamptz,
  refusal text
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000);
CREATE INDEX outbox_prompt ON ${schema}.outbox (namespace, target, id) WHERE NOT delayed AND refused_at IS NULL;
CREATE INDEX outbox_delayed ON ${schema}.outbox (namespace, target, due_at, id) WHERE delayed AND refused_at IS NULL;
CREATE INDEX outbox_refused ON ${schema}.outbox (namespace, id) WHERE refused_at IS NOT NULL;

CREATE FUNCTION ${schema}.outbox_check_reservation() RETURNS trigger LANGUAGE plpgsql AS $function$ BEGIN
  IF EXISTS (SELECT FROM ${schema}.outbox WHERE id = NEW.id AND body IS NULL) THEN
    RAISE EXCEPTION 'lanebus: COMMIT came before publish() had written its event. Await publish() first.';
  END IF;
  RETURN NULL;
END $function$;
CREATE CONSTRAINT TRIGGER outbox_reservation AFTER INSERT ON ${schema}.outbox DEFERRABLE INITIALLY DEFERRED
  FOR EACH ROW WHEN (NEW.body IS NULL) EXECUTE FUNCTION ${schema}.outbox_check_reservation();

CREATE TABLE ${schema}.outbox_leases (
  namespace text,
  target text,
  holder text NOT NULL,
  expires_at timestamptz NOT NULL,
  PRIMARY KEY (namespace, target)
);

-- An external message's id can be too long for an index, so this holds its SHA-256.
CREATE TABLE ${schema}.inbox (
  namespace text,
  group_name text,
  id_hash bytea,
  expires_at timestamptz NOT NULL,
  PRIMARY KEY (namespace, group_name, id_hash)
);
CREATE INDEX inbox_expiry ON ${schema}.inbox (expires_at);
`,
    },
    {
      breaking: true,
      sql: (schema) => `ALTER TABLE ${schema}.outbox_leases ADD COLUMN terms text[] NOT NULL DEFAULT '{}';`,
    },
    // Ahead of the next, which waits for a transaction that has published, and that may be waiting for these.
    { breaking: false, sql: sagaTables },
    { breaking: false, sql: dedupeTable },
    // Before the outbox's lock is taken, as in a handler, or a script that runs as one transaction could deadlock.
    { breaking: false, sql: inboxEvents },
    {
      breaking: false,
      sql: (schema) => `
-- Writers queue behind a wait for this lock, so it waits in short spells, in case a transaction stays open.
DECLARE
  usual_timeout text := current_setting('lock_timeout');
BEGIN
  FOR attempt IN 1..10 LOOP
    BEGIN
      PERFORM set_config('lock_timeout', least(50 << attempt, 3000)::text, true);
      LOCK ${schema}.outbox IN SHARE MODE;
      EXIT;
    EXCEPTION WHEN lock_not_available THEN
      IF attempt = 10 THEN
        RAISE lock_not_available USING MESSAGE =
          'lanebus cannot index the outbox while a transaction that has written to it stays open. End that one, and start again';
      END IF;
      PERFORM pg_sleep(least(attempt * 0.2, 1));
    END;
  END LOOP;
  PERFORM set_config('lock_timeout', usual_timeout, true);
END;
CREATE INDEX outbox_prompt_lanes ON ${schema}.outbox
  (namespace, target, coalesce(hashtextextended(encode(key, 'hex'), 0), id), id) WHERE NOT delayed AND refusal IS NULL;
CREATE INDEX outbox_delayed_lanes ON ${schema}.outbox
  (namespace, target, coalesce(hashtextextended(encode(key, 'hex'), 0), id), due_at, id) WHERE delayed AND refusal IS NULL;
`,
    },
    { breaking: false, sql: scheduleTable },
  ],
};
