import { hash } from "node:crypto";
import type {
  Fence,
  InboxOwner,
  SagaQuery,
  SagaRecord,
  SagaStep,
  SagaTable,
  StepResult,
  TimerSending,
  Transaction,
} from "../../../port/store.ts";
import { translate } from "../client/errors.ts";
import { deleteSome } from "../storage/deletion.ts";
import type { StoreDatabase } from "./database.ts";
import { explainFailedCommit } from "./inbox-errors.ts";
import { fullKey } from "./inbox-sql.ts";
import { countRecords } from "./inbox-table.ts";
import { millisecondsLiteral, nameLiteral, textLiteral } from "./literals.ts";
import { base64, entriesAsJson } from "./outbox-entries.ts";

const TIMERS_PER_SEND = 1000;
const OF_SAGA = "namespace = $1 AND saga = $2";
const RESULTS: Record<string, StepResult> = { c: "committed", s: "stale", d: "duplicate" };

type Loaded = [
  version: string | null,
  state: string | null,
  timers: string | null,
  seen: string,
  holder: string | null,
];

/** Of the key as JSON, since UTF-8 would make one key of two that differ in a lone surrogate. */
function hashOf(key: string): string {
  return hash("sha256", JSON.stringify(key));
}

function stepAsJson({ incarnation }: InboxOwner, step: SagaStep): object {
  const { key, fence, event, expected, version, state, clear, set, publishes } = step;
  return {
    ...fence,
    hash: hashOf(key),
    key: base64(key),
    event: event && fullKey(incarnation, event),
    expected,
    version,
    state: base64(state),
    clear,
    set: set.map(({ due, body, ...timer }) => ({ ...timer, ...due, body: base64(body) })),
    publishes: entriesAsJson(publishes),
  };
}

/** In every statement with parameters, $1 is the namespace and $2 the saga. */
export class PostgresSagas implements SagaTable {
  readonly #database: StoreDatabase;
  readonly #schema: string;
  readonly #retention: string;

  constructor(database: StoreDatabase, inboxRetention: number) {
    this.#database = database;
    this.#schema = database.schema;
    this.#retention = inboxRetention === Infinity ? "NULL" : `'${inboxRetention}'`;
  }

  async load({ group, incarnation }: InboxOwner, queries: readonly SagaQuery[]): Promise<SagaRecord[]> {
    const schema = this.#schema;
    const ofKey = `${OF_SAGA} AND key_hash = decode(asked.hash, 'hex')`;
    // Each look-up is a subquery with a limit or an aggregate, which stale statistics cannot turn into a join.
    const text = `
      SELECT stored.version, encode(stored.state, 'base64'),
        (SELECT json_agg(json_build_object(
          'name', name, 'id', id, 'dueAt', floor(extract(epoch FROM due_at) * 1000), 'isStopped', send_at IS NULL
        )) FROM ${schema}.saga_timers WHERE ${ofKey}),
        ${countRecords(schema, "decode(asked.event, 'hex')")},
        (SELECT holder FROM ${schema}.saga_fences WHERE ${OF_SAGA} AND partition = asked.part)
      FROM unnest($3::text[], $4::text[], $5::integer[]) WITH ORDINALITY asked (hash, event, part, place)
      LEFT JOIN LATERAL (SELECT version, state FROM ${schema}.saga_states WHERE ${ofKey} LIMIT 1) stored ON true
      ORDER BY place`;
    const rows = await this.#query<Loaded>(
      text,
      group,
      queries.map(({ key }) => hashOf(key)),
      queries.map(({ event }) => (event ? fullKey(incarnation, event) : null)),
      queries.map(({ partition }) => partition ?? null),
    );
    return rows.map(([version, state, timers, seen, holder]) => ({
      version: version ?? undefined,
      state: state === null ? undefined : Buffer.from(state, "base64").toString(),
      timers: JSON.parse(timers ?? "[]"),
      isHandled: seen !== "0",
      holder: holder ?? undefined,
    }));
  }

  async takeFence(saga: string, { partition, holder }: Fence): Promise<void> {
    const text = `INSERT INTO ${this.#schema}.saga_fences (namespace, saga, partition, holder) VALUES ($1, $2, $3, $4)
      ON CONFLICT (namespace, saga, partition) DO UPDATE SET holder = excluded.holder`;
    await this.#query(text, saga, partition, holder);
  }

  async commit(owner: InboxOwner, steps: readonly SagaStep[], client?: Transaction): Promise<StepResult[]> {
    const json = JSON.stringify(steps.map((step) => stepAsJson(owner, step)));
    const answer = client
      ? await this.#commitIn(client, owner.group, json)
      : (await this.#query(this.#commitCall("$1, $2, $3::jsonb"), owner.group, json))[0]?.[0];
    if (answer?.length !== steps.length) throw new TypeError("PostgreSQL's client did not give the saga its answer.");
    return [...answer].map((letter) => RESULTS[letter] as StepResult);
  }

  /** One caller at a time sends, or a key's later timer could pass an earlier one. The others find it still due. */
  async sendDue({ saga, target, token, resendAfter }: TimerSending): Promise<{ sent: number; nextIn: number }> {
    const timers = `${this.#schema}.saga_timers`;
    const [space, owner] = [this.#database.namespace, saga].map(nameLiteral);
    const ofSaga = `namespace = ${space} AND saga = ${owner}`;
    const text = `
      WITH due AS (
        SELECT ctid FROM ${timers} WHERE ${ofSaga} AND send_at <= now()
          AND (SELECT pg_try_advisory_xact_lock(hashtext('lanebus.timers'), hashtext(${space} || ' ' || ${owner})))
        ORDER BY send_at, name LIMIT ${TIMERS_PER_SEND} FOR UPDATE SKIP LOCKED
      ), marked AS (
        UPDATE ${timers} SET sent_at = coalesce(sent_at, now()),
          send_at = now() + greatest(${millisecondsLiteral(resendAfter)}, now() - sent_at)
        WHERE ctid = ANY(ARRAY(SELECT ctid FROM due)) RETURNING type, key, body, due_at, name
      ), sent AS (
        INSERT INTO ${this.#schema}.outbox (namespace, target, type, key, recipient, token, body)
        SELECT ${space}, ${nameLiteral(target)}, type, key, ${owner}, ${nameLiteral(token)} || row_number() OVER (), body
        FROM marked ORDER BY due_at, name RETURNING 1
      ) SELECT (SELECT count(*) FROM sent), (
        SELECT extract(epoch FROM send_at - now()) * 1000 FROM ${timers} WHERE ${ofSaga} AND send_at IS NOT NULL
        ORDER BY send_at LIMIT 1
      )`;
    const [row] = await this.#database.queryByIndex<[sent: string, nextIn: string | null]>(text);
    return { sent: Number(row?.[0]), nextIn: Number(row?.[1] ?? Infinity) };
  }

  async stopSending(saga: string, key: string, timerId: string): Promise<void> {
    const text = `UPDATE ${this.#schema}.saga_timers SET send_at = NULL
      WHERE ${OF_SAGA} AND key_hash = decode($3, 'hex') AND id = $4`;
    await this.#query(text, saga, hashOf(key), timerId);
  }

  /** The fences go first, so that no step which is under way can add to what is being deleted. */
  async forget(saga: string): Promise<void> {
    for (const [table, size] of [["fences"], ["timers"], ["states", "length(state)"]]) {
      const text = deleteSome(`${this.#schema}.saga_${table}`, size, "saga = $2");
      while ((await this.#query(text, saga)).length > 0);
    }
  }

  #commitCall(args: string): string {
    return `SELECT ${this.#schema}.saga_commit(${args}, ${this.#retention}) AS answer`;
  }

  async #commitIn(client: Transaction, saga: string, json: string): Promise<string | undefined> {
    const args = `${nameLiteral(this.#database.namespace)}, ${nameLiteral(saga)}, ${textLiteral(json)}::jsonb`;
    try {
      return ((await client.query(this.#commitCall(args))).rows[0] as { answer: string } | undefined)?.answer;
    } catch (error) {
      throw explainFailedCommit(translate(error));
    }
  }

  #query<Row extends readonly (string | null)[] = string[]>(text: string, ...values: unknown[]): Promise<Row[]> {
    return this.#database.query<Row>(text, [this.#database.namespace, ...values]);
  }
}
