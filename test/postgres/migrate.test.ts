import pg from "pg";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { migrate, printMigrations } from "../../src/transports/postgres/storage/migrate.ts";
import { launchPgBouncer, pgBouncerPath } from "../support/pgbouncer.ts";
import { PostgresServer, postgresPath, sql } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";

const step = (text: string, breaking = false) => ({
  breaking,
  sql: (schema: string) => text.replace("$schema", schema),
});
const steps = [step("CREATE TABLE $schema.notes (n integer);", true), step("INSERT INTO $schema.notes VALUES (1);")];
const set = { name: "notes", steps };

function poolOn(connectionString: string) {
  const pool = new pg.Pool({ connectionString }).on("error", () => {});
  onTestFinished(() => pool.end());
  return pool;
}

describeWith("postgres and pgbouncer", postgresPath && pgBouncerPath, "PostgreSQL migrations", () => {
  let server: PostgresServer;
  beforeAll(async () => {
    server = await PostgresServer.launch();
  });
  afterAll(() => server.dispose());

  async function race(url: string, schema: string) {
    const pool = poolOn(url);
    const other = { name: "other", steps: [step("CREATE TABLE $schema.other ();")] };
    await Promise.all(Array.from({ length: 10 }, (_, n) => migrate(pool, schema, n % 3 ? set : other)));
    expect(await sql(url, `SELECT n FROM "${schema}".notes`)).toEqual([{ n: 1 }]);
    expect(await sql(url, `SELECT FROM "${schema}".other`)).toEqual([]);
  }

  it.each(["read committed", "serializable"])("are applied once by racing starters, under %s", async (level) => {
    const url = `${server.url}?options=${encodeURIComponent(`-c default_transaction_isolation=${level.replace(" ", "\\ ")}`)}`;
    for (let round = 0; round < 3; round++) await race(url, `${level.slice(0, 4)}${round}`);
  });

  it("are applied through PgBouncer, in a schema named by a keyword", async () => {
    const bouncer = await launchPgBouncer(server);
    onTestFinished(bouncer.dispose);
    await race(bouncer.url, "user");
  });

  it("make a new schema whole or not at all, and upgrade one a step at a time", async () => {
    const pool = poolOn(server.url);
    const broken = { name: "notes", steps: [...steps, step("INSERT INTO $schema.notes VALUES (2); PERFORM 1 / 0;")] };
    await expect(migrate(pool, "broken", broken)).rejects.toThrow(/division by zero/);
    expect(await sql(server.url, "SELECT FROM pg_tables WHERE schemaname = 'broken'")).toEqual([]);
    await migrate(pool, "broken", { name: "notes", steps: steps.slice(0, 1) });
    await expect(migrate(pool, "broken", broken)).rejects.toThrow(/division by zero/);
    expect(await sql(server.url, "SELECT n FROM broken.notes")).toEqual([{ n: 1 }]);
  });

  it.each(["bus", "script"])("applied by a newer %s stop older code only past a breaking one", async (schema) => {
    const pool = poolOn(server.url);
    const all = [
      ...steps,
      step("ALTER TABLE $schema.notes RENAME n TO m;", true),
      step("CREATE TABLE $schema.more ();"),
    ];
    const release = (known: number) => ({ name: "notes", steps: all.slice(0, known) });
    const upgrade = (known: number) =>
      schema === "bus"
        ? migrate(pool, schema, release(known))
        : sql(server.url, printMigrations(schema, release(known)));
    const connect = (known: number) =>
      migrate(pool, schema, release(known)).then(
        () => "ok",
        ({ code }) => code,
      );
    await upgrade(2);
    expect(await connect(1)).toBe("ok");
    await upgrade(4);
    expect(await Promise.all([1, 2, 3, 4].map(connect))).toEqual(["NEWER_FORMAT", "NEWER_FORMAT", "ok", "ok"]);
    expect(await sql(server.url, `SELECT m FROM ${schema}.notes`)).toEqual([{ m: 1 }]);
  });

  it("need no right to create once the printed script has been applied, which may be done twice", async () => {
    await server.admin("CREATE ROLE reader LOGIN PASSWORD 'reader'");
    const pool = poolOn(server.urlOf("app", { user: "reader", password: "reader" }));
    await expect(migrate(pool, "printed", set)).rejects.toMatchObject({ code: "ACCESS_DENIED" });
    for (let round = 0; round < 2; round++) await sql(server.url, printMigrations("printed", set));
    await sql(server.url, "GRANT USAGE ON SCHEMA printed TO reader; GRANT SELECT ON printed.migrations TO reader");
    await migrate(pool, "printed", set);
    expect(await sql(server.url, "SELECT n FROM printed.notes")).toEqual([{ n: 1 }]);
  });
});
