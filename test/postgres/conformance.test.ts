import { afterAll, beforeAll } from "vitest";
import { postgres } from "../../src/transports/postgres/index.ts";
import { itLeavesNothing } from "../scenarios/deletion.ts";
import { itConforms } from "../support/conformance.ts";
import { namespaceRows } from "../support/postgres-rows.ts";
import { PostgresServer, postgresPath, sql } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";

describeWith("postgres", postgresPath, "conformance on PostgreSQL", () => {
  let server: PostgresServer;
  beforeAll(async () => {
    server = await PostgresServer.launch();
  });
  afterAll(() => server.dispose());

  itConforms(() => postgres(server.url), { retains: true });
  itLeavesNothing(
    () => server.url,
    () => namespaceRows(server.url),
    (namespace) =>
      sql(server.url, "DELETE FROM lanebus.ledger WHERE namespace = $1 AND key LIKE 'group.%'", [namespace]),
  );
});
