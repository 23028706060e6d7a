import type { OutboxEntry, ScheduleTable, StoredSchedule } from "../../../port/store.ts";
import type { StoreDatabase } from "./database.ts";
import { entriesAsJson } from "./outbox-entries.ts";

const milliseconds = (time: string): string => `floor(extract(epoch FROM ${time}) * 1000)`;
const timestamp = (parameter: string): string => `to_timestamp(${parameter}::float8 / 1000)`;

/** In every statement, $1 is the namespace and $2 the name. */
export class PostgresSchedules implements ScheduleTable {
  readonly #database: StoreDatabase;
  readonly #table: string;

  constructor(database: StoreDatabase) {
    this.#database = database;
    this.#table = `${database.schema}.schedules`;
  }

  async read(name?: string): Promise<{ now: number; schedules: StoredSchedule[] }> {
    const text = `
      SELECT ${milliseconds("now()")}, coalesce(json_strip_nulls(json_agg(json_build_object(
        'name', name, 'cron', cron, 'timezone', timezone, 'version', version,
        'next', ${milliseconds("next_at")}, 'last', ${milliseconds("last_at")}
      ))), '[]') FROM ${this.#table} WHERE namespace = $1 AND ($2::text IS NULL OR name = $2)`;
    const [[now, schedules]] = (await this.#query(text, name ?? null)) as [[now: string, schedules: string]];
    return { now: Number(now), schedules: JSON.parse(schedules) };
  }

  async write(
    schedule: StoredSchedule,
    expected: string | undefined,
    entries: readonly OutboxEntry[],
  ): Promise<boolean> {
    const { name, cron, timezone, next, last = null, version } = schedule;
    const columns = "cron, timezone, next_at, last_at, version";
    const row = `$3, $4, ${timestamp("$5")}, ${timestamp("$6")}, $7`;
    const change =
      expected === undefined
        ? `INSERT INTO ${this.#table} (namespace, name, ${columns}) VALUES ($1, $2, ${row}) ON CONFLICT DO NOTHING`
        : `UPDATE ${this.#table} SET (${columns}) = (${row}) WHERE namespace = $1 AND name = $2 AND version = $9`;
    const text = `WITH won AS (${change} RETURNING 1) SELECT ${this.#database.schema}.outbox_add($1, $8::jsonb) FROM won`;
    const values = [name, cron, timezone, next, last, version, JSON.stringify(entriesAsJson(entries))];
    return (await this.#query(text, ...values, ...(expected === undefined ? [] : [expected]))).length > 0;
  }

  async remove(name: string): Promise<boolean> {
    const text = `DELETE FROM ${this.#table} WHERE namespace = $1 AND name = $2 RETURNING 1`;
    return (await this.#query(text, name)).length > 0;
  }

  #query(text: string, ...values: unknown[]): Promise<string[][]> {
    return this.#database.query(text, [this.#database.namespace, ...values]);
  }
}
