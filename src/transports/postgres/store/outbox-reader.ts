import type { OutboxBehind, OutboxFront, OutboxRow, RelayLease } from "../../../port/store.ts";
import type { StoreDatabase } from "./database.ts";
import { keysLiteral, nameLiteral, namesLiteral, numbersLiteral } from "./literals.ts";
import { MAX_BYTES_PER_READ, pageOf, ROW_COLUMNS, type Row, rowOf } from "./outbox-rows.ts";

/** A number for each key, and for each row that has none. Spelled as in the indexes. */
const LANE = "coalesce(hashtextextended(encode(key, 'hex'), 0), id)";
const BEFORE_ALL_LANES = String(-(2n ** 63n));

/**
 * `refusal` is set when `refused_at` is, but only the indexes of lanes have this condition. So however stale its
 * statistics are, the planner cannot pick an index that would take it through the rows of other lanes.
 */
const BY_LANE = "refusal IS NULL";

type Targets = readonly string[];

const eachTarget = (targets: Targets): string => `unnest(${namesLiteral(targets)}) wanted`;

/** Leaves out the rows that stand behind a stuck one of their key. */
function notHeld(stuck: readonly OutboxRow[]): string {
  const keys = keysLiteral([...new Set(stuck.flatMap(({ key }) => key ?? []))]);
  return `(key IS NULL OR key <> ALL(${keys}) OR id = ANY(${numbersLiteral(stuck.map(({ id }) => id))}))`;
}

/** Finds the rows that are due. No statement looks at more of them than its limit allows. */
export class OutboxReader {
  readonly #database: StoreDatabase;
  /** Those of the target `wanted`. */
  readonly #rows: string;

  constructor(database: StoreDatabase) {
    this.#database = database;
    this.#rows = `${database.schema}.outbox WHERE namespace = ${nameLiteral(database.namespace)} AND target = wanted`;
  }

  /**
   * Delayed rows fall in among the others by time. The others go by id alone: the running maximum keeps their order when
   * the clock steps back.
   */
  firstDue(targets: Targets, limit: number, only = "refused_at IS NULL", lane = ""): string {
    const pending = `SELECT * FROM ${this.#rows} AND ${only}`;
    return `
      SELECT found.* FROM ${eachTarget(targets)}, LATERAL (
        SELECT *, max(due_at) OVER (ORDER BY id) AS place
        FROM (${pending} AND NOT delayed AND body IS NOT NULL ORDER BY ${lane} id LIMIT ${limit}) prompt
        UNION ALL
        SELECT *, due_at FROM (${pending} AND delayed AND due_at <= now() ORDER BY ${lane} due_at, id LIMIT ${limit}) late
      ) found`;
  }

  async front({ targets }: RelayLease, limit: number, stuck: readonly OutboxRow[]): Promise<OutboxFront> {
    const rows = `
      SELECT * FROM (
        SELECT *, count(*) OVER () = ${limit} OR sum(octet_length(body)) OVER () >= ${MAX_BYTES_PER_READ} AS is_full
        FROM (${this.firstDue(targets, limit)} ORDER BY place, id LIMIT ${limit}) front
      ) measured WHERE ${notHeld(stuck)}`;
    const text = pageOf(`${ROW_COLUMNS}, is_full::text`, rows, String(limit), "place, id");
    const found = await this.#database.queryByIndex<[...Row, isFull: string]>(text);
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
    const share = Math.max(1, Math.floor(limit / lanes.length));
    // As a range, the lane is part of the order, which the primary key then cannot give.
    const ofLane = this.firstDue(targets, share, `${BY_LANE} AND ${LANE} BETWEEN lane AND lane`, `${LANE},`);
    const rows = `
      SELECT firsts.*, random() AS lot FROM unnest(${numbersLiteral(lanes)}) lane, LATERAL (
        SELECT *, row_number() OVER (ORDER BY place, id) AS turn FROM (${ofLane} ORDER BY place, id LIMIT ${share}) share
      ) firsts WHERE ${notHeld(stuck)}`;
    // Where not all fit, lots are drawn, so that large rows which keep failing cannot always take the room.
    const text = pageOf(ROW_COLUMNS, rows, String(limit), "turn, lot", "place, id");
    return { rows: (await this.#database.queryByIndex<Row>(text)).map(rowOf), cursor };
  }

  /**
   * Walks on through each index of lanes. That of delayed rows may be mostly of lanes with nothing due, and slow to get
   * round, so the lanes of the rows that fell due last come as well.
   */
  async #nextLanes(
    targets: Targets,
    limit: number,
    front: readonly OutboxRow[],
    cursor = `${BEFORE_ALL_LANES} ${BEFORE_ALL_LANES}`,
  ): Promise<{ lanes: string[]; cursor: string }> {
    const [afterPrompt, afterLate] = cursor.split(" ") as [string, string];
    const known = [...new Map(front.map((row) => [row.key ?? row, row])).values()];
    const [keys, ids] = [keysLiteral(known.map(({ key }) => key)), numbersLiteral(known.map(({ id }) => id))];
    const endOf = (walk: string): string =>
      `(SELECT coalesce(max(lane) FILTER (WHERE steps = ${limit}), '${BEFORE_ALL_LANES}') FROM ${walk})`;
    // Steps from one lane to the next, at one descent of the index however long the lane is.
    const walk = (name: string, start: string, kind: string, order: string): string => `
      ${name} (lane, due_at, steps) AS (
        SELECT '${BigInt(start)}'::bigint, NULL::timestamptz, 0
        UNION ALL
        SELECT next.*, steps + 1 FROM ${name} last, LATERAL (
          SELECT head.* FROM ${eachTarget(targets)}, LATERAL (
            SELECT ${LANE}, due_at FROM ${this.#rows} AND ${BY_LANE} AND ${kind}
              AND ${LANE} > last.lane ORDER BY ${LANE}, ${order} LIMIT 1
          ) head ORDER BY 1, 2 LIMIT 1
        ) next WHERE steps < ${limit}
      )`;
    const text = `
      WITH RECURSIVE ${walk("prompt", afterPrompt, "NOT delayed", "id")}, ${walk("late", afterLate, "delayed", "due_at")}
      SELECT ${endOf("prompt")} || ' ' || ${endOf("late")}, to_json(ARRAY(
        SELECT lane::text FROM (
          SELECT lane FROM prompt WHERE steps > 0
          UNION SELECT lane FROM late WHERE due_at <= now()
          UNION SELECT ${LANE} FROM ${eachTarget(targets)}, LATERAL (
            SELECT key, id FROM ${this.#rows} AND refused_at IS NULL
              AND delayed AND due_at <= now() ORDER BY due_at DESC LIMIT ${limit}
          ) latest
          EXCEPT SELECT ${LANE} FROM unnest(${keys}, ${ids}) front (key, id)
        ) lanes
      ))`;
    const [[next, lanes]] = (await this.#database.queryByIndex(text)) as [[cursor: string, lanes: string]];
    return { lanes: JSON.parse(lanes), cursor: next };
  }
}
