import { afterAll, describe, it } from "vitest";
import { storeConformanceCases } from "../../src/testing/index.ts";
import { sqlite, sqliteStore } from "../../src/transports/sqlite/index.ts";
import { itConforms } from "../support/conformance.ts";
import { describeWith } from "../support/requires.ts";
import { hasSqlite, SqliteFolder } from "../support/sqlite-folder.ts";

describeWith("better-sqlite3", hasSqlite, "conformance on SQLite", () => {
  const files = new SqliteFolder();
  afterAll(() => files[Symbol.asyncDispose]());

  itConforms(() => sqlite(files.path), { retains: true });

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
