import pg from "pg";
import { expect, it, onTestFinished } from "vitest";
import { PermanentError } from "../../src/index.ts";
import { Loose, Rig, until } from "../../src/testing/conformance/rig.ts";
import { postgres } from "../../src/transports/postgres/index.ts";
import { usePostgres } from "../store/desk.ts";
import { postgresPath, sql } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";

describeWith("postgres", postgresPath, "dead letters on PostgreSQL", () => {
  const db = usePostgres();

  it("counts in a snapshot a letter with a lower id that commits late", async () => {
    const url = await db.server.createDatabase();
    await using rig = new Rig(postgres(url));
    const bus = await rig.instance((bus) => bus.group("g").on(Loose, () => Promise.reject(new PermanentError("No"))));
    const letters = bus.deadLetters("g");
    const client = new pg.Client(url);
    await client.connect();
    onTestFinished(() => client.end());
    // The first letter's insert waits for this client.
    await client.query(`
      SELECT pg_advisory_lock(1);
      CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
      CREATE TRIGGER hold AFTER INSERT ON lanebus.dead_letters FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION hold()`);
    const waiting = async () =>
      (await sql(url, "SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")).length;
    await bus.publish(Loose, { key: "", n: 1 });
    await until(waiting);
    await bus.publish(Loose, { key: "", n: 2 });
    await until(() => letters.count());
    let done = false;
    const snapshot = letters.snapshot().finally(() => (done = true));
    await until(async () => done || (await waiting()) === 2);
    await client.query("SELECT pg_advisory_unlock(1)");
    await until(async () => (await letters.count()) === 2);
    const { count, asOf } = await snapshot;
    expect(await letters.drop({ asOf })).toBe(count);
  });
});
