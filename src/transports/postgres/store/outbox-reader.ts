import type { OutboxBehind, OutboxFront, OutboxRow, RelayLease } from "../../../port/store.ts";
import type { StoreDatabase } from "./database.ts";
import { MAX_BYTES_PER_READ, pageOf, ROW_COLUMNS, type Row, rowOf } from "./outbox-rows.ts";

/** A number for each key, and for each row that has none. Spelled as in the indexes. */
const LANE = "coalesce(hashtextextended(encode(key, 'hex'), 0), id)";
const BEFORE_ALL_LANES = String(-(2n ** 63n));

/**
 * `refusal` is set when `refused_at` is, but only the indexes of lanes have this condition. So however stale its
 * statistics are, the planner cannot pick an index that would take it through the rows of other lanes.
 */
const BY_LANE = "refusal IS NULL";

/** Leaves out the rows of the keys in $4, but for those in $5. */
const NOT_HELD = "(key IS NULL OR key <> ALL($4::bytea[]) OR id = ANY($5::bigint[]))";

function keysAndIds(rows: readonly OutboxRow[]): [keys: Buffer[], ids: string[]] {
  return [[...new Set(rows.flatMap(({ key }) => key ?? []))].map((key) => Buffer.from(key)), rows.map(({ id }) => id)];
}

/**
 * Finds the rows that are due. No statement looks at more of them than its limit allows. In each, $1 is the namespace,
 * $2 the targets and $3 the limit.
 */
export class OutboxReader {
  readonly #database: StoreDatabase;
  readonly #rows: string;

  constructor(database: StoreDatabase) {
    this.#database = database;
    this.#rows = `${database.schema}.outbox`;
  }

  /**
   * Delayed rows fall in among the others by time. The others go by id alone: the running maximum keeps their order when
   * the clock steps back.
   */
  firstDue(limit: string, only = "refused_at IS NULL", lane = ""): string {
    const pending = `SELECT * FROM ${this.#rows} WHERE namespace = $1 AND target = wanted AND ${only}`;
    return `
      SELECT found.* FROM unnest($2::text[]) wanted, LATERAL (
        SELECT *, max(due_at) OVER (ORDER BY id) AS place
        FROM (${pending} AND NOT delayed AND body IS NOT NULL ORDER BY ${lane} id LIMIT ${limit}) prompt
        UNION ALL
        SELECT *, due_at FROM (${pending} AND delayed AND due_at <= now() ORDER BY ${lane} due_at, id LIMIT ${limit}) late
      ) found`;
  }

  async front({ targets }: RelayLease, limit: number, stuck: readonly OutboxRow[]): Promise<OutboxFront> {
    const rows = `
      SELECT * FROM (
        SELECT *, count(*) OVER () = $3 OR sum(octet_length(body)) OVER () >= ${MAX_BYTES_PER_READ} AS is_full
        FROM (${this.firstDue("$3")} ORDER BY place, id LIMIT $3) front
      ) measured WHERE ${NOT_HELD}`;
    const text = pageOf(`${ROW_COLUMNS}, is_full::text`, rows, "place, id");
    const values = [this.#database.namespace, targets, limit, ...keysAndIds(stuck)];
    const found = await this.#database.query<[...Row, isFull: string]>(text, values);
    // With none, the rows that were left out may have filled it.
    return { rows: found.map(rowOf), isFull: found[0] ? found[0][7] === "true" : stuck.length > 0 };
  }

  async behind(
    { targets }: RelayLease,
    limit: number,
    stuck: readonly OutboxRow[],
    front: readonly OutboxRow[],
    from: string | undefined,
  ): Promise<OutboxBehind> {
    const { lanes, cursor } = await this.#nextLanes(targets, limit, front, from);
    if (lanes.length === 0) return { rows: [], cursor };
    // As a range, the lane is part of the order, which the primary key then cannot give.
    const ofLane = this.firstDue("$7", `${BY_LANE} AND ${LANE} BETWEEN lane AND lane`, `${LANE},`);
    const rows = `
      SELECT firsts.*, random() AS lot FROM unnest($6::bigint[]) lane, LATERAL (
        SELECT *, row_number() OVER (ORDER BY place, id) AS turn FROM (${ofLane} ORDER BY place, id LIMIT $7) share
      ) firsts WHERE ${NOT_HELD}`;
    // Where not all fit, lots are drawn, so that large rows which keep failing cannot always take the room.
    const text = pageOf(ROW_COLUMNS, rows, "turn, lot", "place, id");
    const share = Math.max(1, Math.floor(limit / lanes.length));
    const values = [this.#database.namespace, targets, limit, ...keysAndIds(stuck), lanes, share];
    return { rows: (await this.#database.query<Row>(text, values)).map(rowOf), cursor };
  }

  /**
   * Walks on through each index of lanes. That of delayed rows may be mostly of lanes with nothing due, and slow to get
   * round, so the lanes of the rows that fell due last come as well.
   */
  async #nextLanes(
    targets: readonly string[],
    limit: number,
    front: readonly OutboxRow[],
    cursor = `${BEFORE_ALL_LANES} ${BEFORE_ALL_LANES}`,
  ): Promise<{ lanes: string[]; cursor: string }> {
    const endOf = (walk: string): string =>
      `(SELECT coalesce(max(lane) FILTER (WHERE steps = $3), '${BEFORE_ALL_LANES}') FROM ${walk})`;
    const text = `
      WITH RECURSIVE ${this.#walk("prompt", "$6", "NOT delayed", "id")},
        ${this.#walk("late", "$7", "delayed", "due_at")}
      SELECT ${endOf("prompt")} || ' ' || ${endOf("late")}, to_json(ARRAY(
        SELECT lane::text FROM (
          SELECT lane FROM prompt WHERE steps > 0
          UNION SELECT lane FROM late WHERE due_at <= now()
          UNION SELECT ${LANE} FROM unnest($2::text[]) wanted, LATERAL (
            SELECT key, id FROM ${this.#rows} WHERE namespace = $1 AND target = wanted AND refused_at IS NULL
              AND delayed AND due_at <= now() ORDER BY due_at DESC LIMIT $3
          ) latest
          EXCEPT SELECT ${LANE} FROM unnest($4::bytea[], $5::bigint[]) front (key, id)
        ) lanes
      ))`;
    const known = [...new Map(front.map((row) => [row.key ?? row, row])).values()];
    const keys = known.map(({ key }) => (key === undefined ? null : Buffer.from(key)));
    const values = [this.#database.namespace, targets, limit, keys, known.map(({ id }) => id), ...cursor.split(" ")];
    const [[next, lanes]] = (await this.#database.query(text, values)) as [[cursor: string, lanes: string]];
    return { lanes: JSON.parse(lanes), cursor: next };
  }

  /** A recursive query that steps from one lane to the next, at one descent of the index however long the lane is. */
  #walk(name: string, start: string, kind: string, order: string): string {
    return `${name} (lane, due_at, steps) AS (
      SELECT ${start}::bigint, NULL::timestamptz, 0
      UNION ALL
      SELECT next.*, steps + 1 FROM ${name} last, LATERAL (
        SELECT head.* FROM unnest($2::text[]) wanted, LATERAL (
          SELECT ${LANE}, due_at FROM ${this.#rows} WHERE namespace = $1 AND target = wanted AND ${BY_LANE} AND ${kind}
            AND ${LANE} > last.lane ORDER BY ${LANE}, ${order} LIMIT 1
        ) head ORDER BY 1, 2 LIMIT 1
      ) next WHERE steps < $3::bigint
    )`;
  }
}
