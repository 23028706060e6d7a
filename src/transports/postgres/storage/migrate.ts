import { createHash } from "node:crypto";
import { LanebusError } from "../../../errors.ts";
import { type Rule, rule } from "../../../support/options.ts";
import { type PostgresPool, queryText, withClient } from "../client/pool.ts";

export const DEFAULT_SCHEMA = "lanebus";

/** Only such a name may reach the text of a query. */
export const aSchemaName: Rule = rule(
  "up to 63 lower-case letters, digits and underscores, not beginning with a digit or pg_",
  (value) => typeof value === "string" && /^(?!pg_)[a-z_][a-z\d_]{0,62}$/.test(value),
);

export interface Migration {
  /** Whether a release that does not know it would misread or damage the schema, and so must refuse to connect. */
  readonly breaking: boolean;
  /** Statements that end in semicolons. `schema` is already quoted. */
  sql(schema: string): string;
}

/** Several sets can share a schema, each with its own version. */
export interface MigrationSet {
  /** Lower-case letters. */
  readonly name: string;
  /** Version 1 comes first. Databases hold them as they were released, so a change, even to a function, is a new step. */
  readonly steps: readonly Migration[];
}

const CHECK_TIMEOUT = 5000;
const STEP_TIMEOUT = 60_000;

export function quoteSchema(schema: string): string {
  return `"${schema}"`;
}

function hasVersionTable(schema: string): string {
  return `EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = '${schema}' AND tablename = 'migrations')`;
}

/** The mark is in the row's name, since 0.1.0 refuses any unknown version under the set's own name and reads no other. */
function rowName({ name }: MigrationSet, breaking: boolean): string {
  return breaking ? name : `${name} compatible`;
}

/**
 * One statement, so one transaction, which a client that hangs cannot keep open. It looks before it creates, since
 * `IF NOT EXISTS` needs the right to create even when there is nothing to do.
 */
function stepSql(schema: string, set: MigrationSet, version: number): string {
  const step = set.steps[version - 1] as Migration;
  const quoted = quoteSchema(schema);
  const lock = createHash("sha256").update(`lanebus migrations ${schema}`).digest().readBigUInt64BE() >> 1n;
  return `-- lanebus ${set.name}, migration ${version}
DO $migration$ BEGIN
PERFORM pg_advisory_xact_lock(${lock});
IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = '${schema}') THEN
  CREATE SCHEMA ${quoted};
END IF;
IF NOT ${hasVersionTable(schema)} THEN
  CREATE TABLE ${quoted}.migrations (
    name text,
    version integer,
    applied_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (name, version)
  );
END IF;
INSERT INTO ${quoted}.migrations (name, version) VALUES ('${rowName(set, step.breaking)}', ${version}) ON CONFLICT DO NOTHING;
IF NOT FOUND THEN RETURN; END IF;

${step.sql(quoted).trim()}

END $migration$;
`;
}

/** The whole set as a script. It skips what is already applied, so it can be run again after each upgrade. */
export function printMigrations(schema: string, set: MigrationSet): string {
  return set.steps.map((_, index) => stepSql(schema, set, index + 1)).join("\n");
}

/** The last migration that was applied, and the last breaking one. 0 for none. */
function storedVersions(pool: PostgresPool, schema: string, set: MigrationSet): Promise<[number, number]> {
  return withClient(pool, CHECK_TIMEOUT, async (client) => {
    if ((await queryText(client, `SELECT WHERE ${hasVersionTable(schema)}`)).length === 0) return [0, 0];
    const text = `SELECT max(version) AS last, max(version) FILTER (WHERE name = $1) AS breaking
      FROM ${quoteSchema(schema)}.migrations WHERE name IN ($1, $2)`;
    const [row] = await queryText(client, text, [rowName(set, true), rowName(set, false)]);
    return [Number(row?.[0]), Number(row?.[1])];
  });
}

export async function isInstalled(pool: PostgresPool, schema: string, set: MigrationSet): Promise<boolean> {
  return (await storedVersions(pool, schema, set))[0] > 0;
}

/** Applies what is missing. Any number of processes may call it at once; with nothing missing, it only reads. */
export async function migrate(pool: PostgresPool, schema: string, set: MigrationSet): Promise<void> {
  const [stored, breaking] = await storedVersions(pool, schema, set);
  if (breaking > set.steps.length) {
    throw new LanebusError(
      "NEWER_FORMAT",
      `Schema "${schema}" has ${set.name} migration ${breaking}, which is breaking, and this lanebus knows up to ${set.steps.length}. Upgrade lanebus.`,
    );
  }
  const missing = set.steps.map((_, index) => stepSql(schema, set, index + 1)).slice(stored);
  // A new schema appears whole, or a transaction could write to its first table and keep a later step from locking it.
  for (const steps of stored === 0 ? [missing.join("\n")] : missing) {
    // At a stricter level, a starter that waited for the lock would not see what the winner had done.
    const text = `SET TRANSACTION ISOLATION LEVEL READ COMMITTED;\n${steps}`;
    await withClient(pool, STEP_TIMEOUT, (client) => client.query(text));
  }
}
