import { expect, it, onTestFinished } from "vitest";
import { printMigrations } from "../../src/transports/postgres/storage/migrate.ts";
import { TRANSPORT_MIGRATIONS } from "../../src/transports/postgres/storage/migrations.ts";
import { STORE_MIGRATIONS } from "../../src/transports/postgres/store/migrations.ts";
import { PostgresServer, postgresPath, sql } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { CURRENT, describeRelease, Instance } from "./released.ts";

describeRelease("a later release's migrations", (released) => {
  describeWith("postgres", postgresPath, "on PostgreSQL", () => {
    it("stop neither the released version nor this one, until one is breaking", async () => {
      const server = await PostgresServer.launch();
      onTestFinished(() => server.dispose());
      const { url } = server;
      const later = (breaking: boolean) => ({ breaking, sql: () => "" });
      const apply = async (...steps: ReturnType<typeof later>[]) => {
        for (const set of [TRANSPORT_MIGRATIONS, STORE_MIGRATIONS]) {
          await sql(url, printMigrations("lanebus", { ...set, steps: [...set.steps, ...steps] }));
        }
      };
      const inBoth = (check: (instance: Instance) => Promise<void>) =>
        Promise.all(
          Object.entries({ old: released(), new: CURRENT }).map(async ([name, root]) => {
            await using instance = new Instance({ name, root, broker: url, database: url, namespace: name });
            await check(instance);
          }),
        );

      await sql(url, "CREATE TABLE handled (origin text, key text, n integer)");
      await apply(later(false));
      await inBoth((instance) => instance.until(() => instance.said("handled").length > 0));
      await apply(later(false), later(true));
      await inBoth(async (instance) => {
        await instance.exited;
        expect(instance.stderr).toContain("NEWER_FORMAT");
      });
    });
  });
});
