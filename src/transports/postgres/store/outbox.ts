import { lastNumber } from "../../../kit/dead-letters.ts";
import type {
  DedupeResult,
  OutboxBehind,
  OutboxFront,
  OutboxStats,
  OutboxTable,
  Refusal,
  RefusedChoice,
  RefusedRow,
  RelayLease,
  StandbyClaim,
} from "../../../port/store.ts";
import type { Snapshot } from "../../../port/transport.ts";
import { isRowId } from "../client/pool.ts";
import type { StoreDatabase } from "./database.ts";
import { claimsAsJson, readClaims } from "./dedupe.ts";
import { millisecondsLiteral, nameLiteral, namesLiteral } from "./literals.ts";
import { OutboxReader } from "./outbox-reader.ts";
import { pageOf, ROW_COLUMNS, type Row, rowOf } from "./outbox-rows.ts";
import { OutboxWriter } from "./outbox-writer.ts";
import { sweep } from "./sweep.ts";

/** Refusals share this lock, so that a snapshot can wait for those that have their time but have not committed. */
const REFUSAL_LOCK = "hashtext('lanebus.refused'), hashtext($1::text)";
const REFUSED_MICROS = "round(extract(epoch FROM refused_at) * 1000000)::bigint";

/** In every statement with parameters, $1 is the namespace. */
export class PostgresOutbox extends OutboxWriter implements OutboxTable {
  readonly #database: StoreDatabase;
  readonly #rows: string;
  readonly #leases: string;
  readonly #reader: OutboxReader;

  constructor(database: StoreDatabase) {
    super(database);
    this.#database = database;
    this.#rows = `${database.schema}.outbox`;
    this.#leases = `${database.schema}.outbox_leases`;
    this.#reader = new OutboxReader(database);
  }

  /**
   * Each target has a row. A term goes on only from one lease of a single target to the next, since every row of a lease
   * must name its term. A race can win some of the rows, which then run out.
   */
  async claim({ targets, holder, duration }: RelayLease): Promise<string[]> {
    const [space, name] = [this.#database.namespace, holder].map(nameLiteral);
    const all = namesLiteral(targets);
    const text = `
      INSERT INTO ${this.#leases} AS lease (namespace, target, holder, expires_at, terms)
      SELECT ${space}, leased, ${name}, now() + ${millisecondsLiteral(duration)}, ARRAY[${name}]
      FROM unnest(${all}) leased
      WHERE NOT EXISTS (SELECT FROM ${this.#leases} WHERE namespace = ${space} AND target = ANY(${all}) AND expires_at > now())
        AND EXISTS (${this.#reader.firstDue(targets, 1)})
      ORDER BY leased
      ON CONFLICT (namespace, target) DO UPDATE SET holder = excluded.holder, expires_at = excluded.expires_at,
        terms = CASE WHEN lease.expires_at = '-infinity' AND lease.terms <> '{}' AND ${targets.length === 1} THEN lease.terms
          ELSE excluded.terms || lease.terms END
      WHERE lease.expires_at <= now()
      RETURNING to_json(terms)`;
    const won = await this.#database.queryByIndex<[terms: string]>(text);
    return won.length < targets.length ? [] : [...new Set(won.flatMap(([terms]): string[] => JSON.parse(terms)))];
  }

  read(...args: Parameters<OutboxTable["read"]>): Promise<OutboxFront> {
    return this.#reader.front(...args);
  }

  readBehind(...args: Parameters<OutboxTable["readBehind"]>): Promise<OutboxBehind> {
    return this.#reader.behind(...args);
  }

  async settle({ targets, holder }: RelayLease, sent: readonly string[], giveBack: boolean): Promise<boolean> {
    const text = `
      WITH held AS (
        UPDATE ${this.#leases} SET terms = terms[1:1],
          expires_at = CASE WHEN NOT $5 THEN expires_at WHEN cardinality($2::text[]) = 1 THEN '-infinity' ELSE now() END
        WHERE namespace = $1 AND target = ANY($2) AND holder = $3 RETURNING holder
      ), whole AS (SELECT count(*) FROM held HAVING count(*) = cardinality($2)),
      sent AS (DELETE FROM ${this.#rows} WHERE id = ANY($4::bigint[]) AND EXISTS (SELECT FROM whole))
      SELECT * FROM whole`;
    return (await this.#query(text, targets, holder, sent, giveBack)).length > 0;
  }

  async refuse(id: string, { code, message }: Refusal): Promise<boolean> {
    const text = `UPDATE ${this.#rows} SET refused_at = clock_timestamp(), refusal = $3
      FROM pg_advisory_xact_lock_shared(${REFUSAL_LOCK})
      WHERE namespace = $1 AND id = $2 AND refused_at IS NULL RETURNING id`;
    return (await this.#query(text, id, JSON.stringify({ code, message }))).length > 0;
  }

  async listRefused(limit: number, after = "0"): Promise<RefusedRow[]> {
    if (!isRowId(after)) return [];
    const refused = `SELECT * FROM ${this.#rows} WHERE namespace = $1 AND refused_at IS NOT NULL AND id > $2`;
    const text = pageOf(`${ROW_COLUMNS}, refusal, extract(epoch FROM refused_at) * 1000`, refused, "$3", "id");
    return (await this.#query<[...Row, refusal: string, at: string]>(text, after, limit)).map((row) => ({
      ...rowOf(row),
      refusal: JSON.parse(row[7]),
      refusedAt: new Date(Number(row[8])).toISOString(),
    }));
  }

  /** By the time of refusal, since an old row can be refused late, or again after a replay. */
  async snapshotRefused(): Promise<Snapshot> {
    const refused = `FROM ${this.#rows} WHERE namespace = $1 AND refused_at IS NOT NULL`;
    const asOf = (await this.#query(`SELECT max(${REFUSED_MICROS}) ${refused}`))[0]?.[0] ?? "0";
    await this.#query(`SELECT pg_advisory_xact_lock(${REFUSAL_LOCK})`);
    const counted = await this.#query(`SELECT count(*) ${refused} AND ${REFUSED_MICROS} <= $2`, asOf);
    return { count: Number(counted[0]?.[0]), asOf };
  }

  replayRefused(choice: RefusedChoice): Promise<number> {
    return this.#changeRefused(`UPDATE ${this.#rows} SET refused_at = NULL, refusal = NULL`, choice);
  }

  dropRefused(choice: RefusedChoice): Promise<number> {
    return this.#changeRefused(`DELETE FROM ${this.#rows}`, choice);
  }

  async stats(): Promise<OutboxStats> {
    const due = "refused_at IS NULL AND (NOT delayed OR due_at <= now())";
    const text = `
      SELECT count(*) FILTER (WHERE ${due}),
        greatest(0, round(extract(epoch FROM now() - min(due_at) FILTER (WHERE ${due})) * 1000)),
        count(*) FILTER (WHERE delayed AND due_at > now()),
        count(refused_at)
      FROM ${this.#rows} WHERE namespace = $1`;
    const [depth = 0, age = 0, delayed = 0, refused = 0] = (await this.#query(text)).flat().map(Number);
    return { depth, age, delayed, refused };
  }

  async dedupe(claims: readonly StandbyClaim[]): Promise<DedupeResult[]> {
    const [row] = await this.#query(`SELECT ${this.#database.schema}.dedupe_try($1, $2::jsonb)`, claimsAsJson(claims));
    return readClaims(row?.[0] as string);
  }

  /** It passes over those that are being withdrawn, or the two could deadlock. */
  async postpone(rows: readonly string[], delay: number): Promise<void> {
    const text = `UPDATE ${this.#rows} SET due_at = greatest(due_at, now() + $3::float8 * interval '1 millisecond')
      WHERE id = ANY(ARRAY(SELECT id FROM ${this.#rows} WHERE id = ANY($2::bigint[]) FOR UPDATE SKIP LOCKED))
        AND namespace = $1 AND due_at > now()`;
    await this.#query(text, rows, delay);
  }

  async withdraw(rows: readonly string[]): Promise<void> {
    await this.#query(`DELETE FROM ${this.#rows} WHERE namespace = $1 AND id = ANY($2::bigint[])`, rows);
  }

  sweep(): Promise<boolean> {
    return sweep(this.#database, `${this.#database.schema}.dedupes`);
  }

  async #changeRefused(statement: string, choice: RefusedChoice): Promise<number> {
    const text = `
      WITH changed AS (
        ${statement} WHERE namespace = $1 AND refused_at IS NOT NULL AND ($2::bigint[] IS NULL OR id = ANY($2))
          AND ($3::bigint IS NULL OR ${REFUSED_MICROS} <= $3) RETURNING id
      ) SELECT count(*) FROM changed`;
    const ids = Array.isArray(choice) ? choice.filter(isRowId) : null;
    const last = choice !== "all" && "asOf" in choice ? lastNumber(choice.asOf) : null;
    return Number((await this.#query(text, ids, last))[0]?.[0]);
  }

  #query<Columns extends readonly (string | null)[] = string[]>(
    text: string,
    ...values: unknown[]
  ): Promise<Columns[]> {
    return this.#database.query<Columns>(text, [this.#database.namespace, ...values]);
  }
}
