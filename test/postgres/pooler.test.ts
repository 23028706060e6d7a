import { afterAll, beforeAll, expect, it } from "vitest";
import { postgres } from "../../src/transports/postgres/index.ts";
import { itConforms } from "../support/conformance.ts";
import { launchPgBouncer, type PgBouncer, pgBouncerPath } from "../support/pgbouncer.ts";
import { PostgresServer, postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { clientOn } from "./helpers.ts";

describeWith("postgres and pgbouncer", postgresPath && pgBouncerPath, "through a transaction pooler of two", () => {
  let server: PostgresServer;
  let bouncer: PgBouncer;
  beforeAll(async () => {
    // Dozens of buses share the two connections here, and a busy disk would have them queue past their leases.
    server = await PostgresServer.launch("fsync = off");
    bouncer = await launchPgBouncer(server, 2);
  });
  afterAll(() => bouncer.dispose().then(() => server.dispose()));

  itConforms(() => postgres(bouncer.url), { retains: true }, { policy: false });

  it("all that has left nothing on the pooler's connections", async () => {
    const clients = [await clientOn(bouncer.url), await clientOn(bouncer.url)];
    const backends = new Set();
    for (const client of clients) {
      await client.query("BEGIN");
      const { rows } = await client.query(`SELECT pg_backend_pid() AS backend,
        ARRAY(SELECT pg_listening_channels()) AS channels,
        ARRAY(SELECT name FROM pg_prepared_statements) AS statements,
        ARRAY(SELECT objid::text FROM pg_locks WHERE locktype = 'advisory') AS locks,
        ARRAY(SELECT name FROM pg_settings WHERE source = 'session' AND name !~ '^(application|transaction)_') AS settings`);
      expect(rows[0]).toMatchObject({ channels: [], statements: [], locks: [], settings: [] });
      backends.add(rows[0].backend);
    }
    expect(backends.size).toBe(2);
  });
});
