import { routeOf } from "../../src/port/driver.ts";
import { postgres } from "../../src/transports/postgres/index.ts";
import type { Broker } from "./broker.ts";
import { APP, PostgresServer, sql } from "./postgres-server.ts";

export async function launchPostgres(): Promise<Broker> {
  const server = await PostgresServer.launch();
  const { url, port } = server;
  return {
    url,
    port,
    transport: (through = url) => postgres(through),
    stop: (how) => server.stop(how),
    start: () => server.start(),
    dispose: () => server.dispose(),
    async inject(namespace, type, partition, body) {
      const text = "SELECT lanebus.append($1, ARRAY[$2::int], ARRAY[$3], ARRAY[length($4::bytea)], $4)";
      await sql(url, text, [namespace, routeOf(partition), type, body]);
    },
    async census() {
      const rows = await server.admin(`SELECT FROM pg_stat_activity WHERE usename = '${APP.user}'`);
      return { connections: rows.length, consumers: 0 };
    },
    async resources(namespace) {
      const text = `SELECT tablename AS name FROM pg_tables WHERE schemaname = 'lanebus'
        UNION ALL SELECT group_name FROM lanebus.queues WHERE namespace = $1`;
      return (await sql(url, text, [namespace])).map(({ name }) => name);
    },
    async deleteQueue(namespace, group) {
      await sql(url, "DELETE FROM lanebus.queues WHERE namespace = $1 AND group_name = $2", [namespace, group]);
    },
    /** Stands in for a disk with no room for the events table to grow. */
    async raiseAlarm() {
      await sql(
        url,
        `CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS
           'BEGIN RAISE disk_full USING MESSAGE = ''could not extend file: No space left on device''; END';
         CREATE TRIGGER refuse BEFORE INSERT ON lanebus.events EXECUTE FUNCTION refuse()`,
      );
      return async () => void (await sql(url, "DROP FUNCTION refuse CASCADE"));
    },
  };
}
