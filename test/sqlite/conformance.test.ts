import { afterAll, describe, it } from "vitest";
import { storeConformanceCases } from "../../src/testing/index.ts";
import { sqlite, sqliteStore } from "../../src/transports/sqlite/index.ts";
import { itLeavesNothing } from "../scenarios/deletion.ts";
import { itConforms } from "../support/conformance.ts";
import { describeWith } from "../support/requires.ts";
import { hasSqlite, SqliteFolder, sqlOn, tablesInUse } from "../support/sqlite-folder.ts";

describeWith("better-sqlite3", hasSqlite, "conformance on SQLite", () => {
  const files = new SqliteFolder();
  afterAll(() => files[Symbol.asyncDispose]());

  itConforms(() => sqlite(files.path), { retains: true });
  itLeavesNothing(
    () => files.url,
    async () => [files.path, files.storePath].flatMap(tablesInUse),
    async (namespace) => sqlOn(files.path, "DELETE FROM records WHERE namespace = ? AND key LIKE 'group.%'", namespace),
  );

  describe("sqliteStore", () => {
    const outside = { query: async () => ({ rows: [] }) };
    for (const { name, run } of storeConformanceCases()) {
      it.concurrent(name, () => {
        const store = sqliteStore(files.storePath);
        return run({ store, outside, transaction: store.transaction });
      });
    }
  });
});
