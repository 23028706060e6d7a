import { setImmediate as nextTurn } from "node:timers/promises";
import { type Body, type DeadLetterTable, lastNumber } from "../../driver.ts";
import { MOST_BYTES, type Session } from "./client/session.ts";

const LETTERS = "FROM dead_letters WHERE namespace = @ns AND group_name = ?";
const LONGEST_PAGE = 256;

const isId = (text: string): boolean => /^(0|[1-9]\d{0,14})$/.test(text);

export function deadLettersOf({ database, sql }: Session, group: string): DeadLetterTable {
  const lastId = (): number => sql.value(`SELECT max(id) ${LETTERS}`, group) ?? 0;
  return {
    add: (body, note) =>
      database.write(() => void sql.run("INSERT INTO dead_letters VALUES (NULL, @ns, ?, ?, ?)", group, note, body)),
    async *scan({ ids, after = "0", asOf }, wanted = LONGEST_PAGE) {
      const last = asOf === undefined ? await database.read(lastId) : Number(lastNumber(asOf));
      const among = ids ? "AND id IN (SELECT value FROM json_each(?))" : "";
      const text = `SELECT id, note, body ${LETTERS} AND id > ? AND id <= ? ${among} ORDER BY id LIMIT +?`;
      const values = [last, ...(ids ? [`[${ids.filter(isId)}]`] : []), Math.min(wanted, LONGEST_PAGE)];
      for (let from = after; isId(from); await nextTurn()) {
        const page = await database.read(() =>
          sql.upTo<[number, string, Body]>(MOST_BYTES, text, group, Number(from), ...values),
        );
        for (const [id, note, body] of page) yield { id: String(id), note, body };
        from = String(page.at(-1)?.[0]);
      }
    },
    remove: (letters) =>
      database.write(
        () => letters.filter(({ id }) => sql.run(`DELETE ${LETTERS} AND id = ?`, group, +id).changes).length,
      ),
    snapshot: () =>
      database.read(() => {
        const last = lastId();
        return { count: sql.value(`SELECT count(*) ${LETTERS} AND id <= ?`, group, last) ?? 0, asOf: String(last) };
      }),
  };
}
