import { type BrokerClock, ignore, LEASE_TIME, type PageStore, type StateStore } from "../../../driver.ts";
import { deleteAll, type Session } from "../client/session.ts";

export function stateStoreOf({ database, sql, news, presence }: Session, clock: BrokerClock): StateStore {
  const ofKey = "FROM records WHERE namespace = @ns AND key = ?";
  return {
    leaseTime: LEASE_TIME,
    clock,
    presence,
    now: () => clock.now(),
    get: (key) =>
      database.read(() => {
        const row = sql.get<[string, number]>(`SELECT value, revision ${ofKey}`, key);
        return row && { value: row[0], revision: row[1] };
      }),
    put: (key, value, expected) =>
      database.write(() => {
        if (sql.value(`SELECT revision ${ofKey}`, key) !== expected?.revision) return undefined;
        return Number(sql.run("REPLACE INTO records VALUES (NULL, @ns, ?, ?)", key, value).lastInsertRowid);
      }),
    remove: (key) => database.write(() => void sql.run(`DELETE ${ofKey}`, key)),
    signal: (key) => void database.write(() => news.tell(key), false).catch(ignore),
    listen: (key, listener) => news.listen(key, listener),
  };
}

export function pageStoreOf(session: Session): PageStore {
  const { database, sql } = session;
  const ofName = "FROM pages WHERE namespace = @ns AND name = ?";
  return {
    pageSize: 256 * 1024,
    putPages: (pages) =>
      database.write(() => {
        for (const { name, text } of pages) sql.run("REPLACE INTO pages VALUES (@ns, ?, ?)", name, text);
      }),
    getPage: (name) => database.read(() => sql.value<string>(`SELECT text ${ofName}`, name)),
    removePages: (names) =>
      database.write(() => {
        for (const name of names) sql.run(`DELETE ${ofName}`, name);
      }),
    // "/" comes next after ".".
    clearPages: (prefix) => deleteAll(session, "pages", "name > ? AND name < ?", `${prefix}.`, `${prefix}/`),
  };
}
