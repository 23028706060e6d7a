import { checkOptions } from "../../../support/options.ts";
import { STORE_MIGRATIONS } from "../store/migrations.ts";
import { aSchemaName, DEFAULT_SCHEMA, type MigrationSet, printMigrations } from "./migrate.ts";
import { claiming } from "./sql/claiming.ts";
import { filtering } from "./sql/filtering.ts";
import { reading } from "./sql/reading.ts";
import { tables } from "./sql/tables.ts";
import { writing } from "./sql/writing.ts";

export const TRANSPORT_MIGRATIONS: MigrationSet = {
  name: "transport",
  steps: [
    { breaking: true, sql: (schema) => [tables, writing, reading, claiming].map((part) => part(schema)).join("\n") },
    { breaking: false, sql: filtering },
  ],
};

/** The SQL that creates or upgrades the schema, for teams that apply it themselves. It can be run more than once. */
export function migrationSql(options: { schema?: string } = {}): string {
  checkOptions("migrationSql()", options, { schema: aSchemaName });
  const { schema = DEFAULT_SCHEMA } = options;
  return [TRANSPORT_MIGRATIONS, STORE_MIGRATIONS].map((set) => printMigrations(schema, set)).join("\n");
}
