import { postgres } from "../../dist/transports/postgres/index.js";
import { PostgresServer, sql } from "../../test/support/postgres-server.ts";
import {
  BOUNCE_DELAY,
  type BrokerBench,
  bounceEarly,
  type Client,
  type Contender,
  choosyTargets,
  type Handle,
  IN_FLIGHT,
  type Payload,
  retryInPlace,
  type Setup,
} from "../contender.ts";
import { lanebus, ON_A_LOG } from "../lanebus.ts";

/** The peers' plans are much slower until the planner has seen the backlog, which autovacuum would do in time. */
const analyze = (url: string, table: string) => sql(url, `ANALYZE ${table}`);

/** Two batches under way, so that the database works on one while the handlers run the other. */
const BOSS_WORKERS = 2;

/** `retryDelay` is in whole seconds. */
async function openBoss({ url, name, ordered }: Setup, retryDelay: number): Promise<Client> {
  const { PgBoss } = await import("pg-boss");
  const boss = new PgBoss({ connectionString: url, schema: `boss_${name}`, useListenNotify: true });
  await boss.on("error", console.error).start();
  await boss.createQueue(name, {
    policy: ordered ? "key_strict_fifo" : "standard",
    notify: true,
    retryDelay,
    retryLimit: 9,
  });
  // Jobs of one insert are ordered by id.
  const optionsOf = ({ key, index }: Payload) =>
    ordered ? { singletonKey: key, id: `00000000-0000-4000-8000-${String(index).padStart(12, "0")}` } : {};
  const run = async (handle: Handle, { id, data }: { id: string; data: Payload }) => {
    try {
      await handle(data);
      return { id, status: "completed" as const };
    } catch {
      return { id, status: "failed" as const };
    }
  };
  return {
    publish: (data) => boss.send(name, data, optionsOf(data)),
    publishMany: (payloads) =>
      boss.insert(
        name,
        payloads.map((data) => ({ data, ...optionsOf(data) })),
      ),
    async consume(handle) {
      await analyze(url, `boss_${name}.job`);
      const polling = { pollingIntervalSeconds: 0.5, notifyPollingIntervalSeconds: 0.5 };
      const options = { ...polling, batchSize: IN_FLIGHT / BOSS_WORKERS, perJobResults: true } as const;
      for (let count = 0; count < BOSS_WORKERS; count++) {
        const worker: string = await boss.work<Payload>(name, options, async (jobs) => {
          const results = await Promise.all(jobs.map((job) => run(handle, job)));
          // Fetch again at once, even after a short batch.
          boss.notifyWorker(worker);
          return results;
        });
      }
    },
    close: () => boss.stop(),
  };
}

const boss: Contender = {
  name: "pg-boss",
  workloads: ["ordered", "faulty", "flood", "latency"],
  backlogs: { ordered: 15_000, flood: 25_000 },
  open: (setup) => openBoss(setup, 0),
};

/** One queue, where an early version fails, to come again. */
const bouncing: Contender = {
  name: "bouncing",
  workloads: ["tickets"],
  runs: "once",
  async open(setup) {
    const client = await openBoss({ ...setup, ordered: false }, BOUNCE_DELAY / 1000);
    return { ...client, publishMany: undefined, consume: (handle) => client.consume(bounceEarly(handle)) };
  },
};

/**
 * A fetch locks every free named queue, so others beside it find nothing and sleep until the next poll. One connection
 * listens, which leaves one for fetches.
 */
const ONE_FETCHER = { concurrency: 24, maxPoolSize: 2 };

/** Its batching is for throughput with no order. A named queue for each key gives order. */
async function openGraphile({ url, name, ordered }: Setup, batching: boolean): Promise<Client> {
  const { Logger, makeWorkerUtils, run } = await import("graphile-worker");
  const shared = { connectionString: url, schema: `graphile_${name}`, logger: new Logger(() => () => {}) };
  const utils = await makeWorkerUtils(shared);
  await utils.migrate();
  const worker =
    batching && !ordered ? { localQueue: { size: 2000 }, completeJobBatchDelay: 50, failJobBatchDelay: 0 } : {};
  const specOf = ({ key }: Payload) => (ordered ? { queueName: key } : {});
  // Jobs with one run_at have no order, so each gets its own.
  const dueOf = ({ index }: Payload) => (ordered ? { runAt: new Date(index) } : {});
  let runner: Awaited<ReturnType<typeof run>> | undefined;
  return {
    publish: (payload) => utils.addJob("bench", payload, specOf(payload)),
    publishMany: (payloads) =>
      utils.addJobs(
        payloads.map((payload) => ({ identifier: "bench", payload, ...specOf(payload), ...dueOf(payload) })),
      ),
    async consume(handle) {
      await analyze(url, `${shared.schema}._private_jobs, ${shared.schema}._private_job_queues`);
      const taskList = { bench: (payload: unknown) => retryInPlace(handle, payload as Payload) };
      runner = await run({
        ...shared,
        taskList,
        concurrency: IN_FLIGHT,
        ...(ordered && ONE_FETCHER),
        noHandleSignals: true,
        preset: { worker },
      });
    },
    async close() {
      await runner?.stop();
      await utils.release();
    },
  };
}

const graphile: Contender = {
  name: "graphile",
  label: "graphile-worker",
  workloads: ["ordered", "faulty", "flood", "latency"],
  backlogs: { ordered: 1200, flood: 50_000 },
  open: (setup) => openGraphile(setup, true),
};

/** Workers in one database wake at each other's jobs, whatever their schemas. */
const SECOND_DATABASE = "unbatched";

const graphileUnbatched: Contender = {
  name: "graphile-unbatched",
  label: "graphile-worker, unbatched",
  workloads: ["latency"],
  open: (setup) => openGraphile({ ...setup, url: new URL(SECOND_DATABASE, setup.url).href }, false),
};

export default {
  /** With PostgreSQL's own defaults, so every commit waits for the disk, and any lines in POSTGRESQL_CONF. */
  async launch() {
    const server = await PostgresServer.launch(process.env.POSTGRESQL_CONF);
    await server.createDatabase(SECOND_DATABASE);
    return { url: server.url, dispose: () => server.dispose() };
  },
  contenders: [lanebus(postgres, ON_A_LOG), boss, graphile, graphileUnbatched, bouncing],
  targets: [
    { workload: "ordered", peer: "redis/groupmq", times: 3 },
    { workload: "ordered", peer: "postgres/pg-boss", times: 4 },
    { workload: "faulty", peer: "redis/groupmq", times: 2.5 },
    { workload: "faulty", peer: "postgres/pg-boss", times: 4 },
    { workload: "flood", peer: "postgres/graphile", times: 2 },
    ...["postgres/graphile", "postgres/graphile-unbatched"].flatMap((peer) => [
      { workload: "latency", peer, times: 1 } as const,
      { workload: "keyed-latency", peer, peerWorkload: "latency", times: 1 } as const,
    ]),
    { workload: "tickets", peer: "postgres/bouncing", times: 20 },
    ...choosyTargets("postgres"),
  ],
} satisfies BrokerBench;
