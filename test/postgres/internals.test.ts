import pg from "pg";
import { expect, it } from "vitest";
import * as internals from "../../src/transports/postgres/client/internals.ts";
import { usePostgres } from "../store/desk.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";

it("pg's pool still shows its settings, and that it is ending", async () => {
  class Client extends pg.Client {}
  const pool = new pg.Pool({ user: "u", password: "p", max: 3, Client });
  expect([internals.isPgPool(pool), internals.sizeOf(pool), internals.isEnding(pool)]).toEqual([true, 3, false]);
  expect(internals.settingsOf(pool)).toMatchObject({ config: { user: "u", password: "p" }, Client });
  await pool.end();
  expect(internals.isEnding(pool)).toBe(true);
});

describeWith("postgres", postgresPath, "pg's client", () => {
  const db = usePostgres();

  it("still shows its process id and its socket", async () => {
    const pool = new pg.Pool({ connectionString: await db.server.createDatabase(), max: 1 });
    const client = (await pool.connect()).on("error", () => {}) as pg.PoolClient & pg.Client;
    const { rows } = await client.query("SELECT pg_backend_pid() AS pid");
    expect(internals.processIdOf(client)).toBe(rows[0].pid);
    expect([internals.isPgClient(client), internals.isExhausted(pool)]).toEqual([true, true]);
    const sleeping = client.query("SELECT pg_sleep(5)");
    internals.destroySocket(client);
    await expect(sleeping).rejects.toThrow(/terminated/);
    client.release(true);
    await pool.end();
  });
});
