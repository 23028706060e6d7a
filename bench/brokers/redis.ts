import { redis } from "../../dist/transports/redis/index.js";
import { RedisServer } from "../../test/support/redis-server.ts";
import {
  type BrokerBench,
  type Contender,
  IN_FLIGHT,
  type Payload,
  queueNames,
  queueOf,
  retryInPlace,
  SERIAL_BACKLOG,
} from "../contender.ts";
import { lanebus, ON_A_LOG } from "../lanebus.ts";

const groupmq: Contender = {
  name: "groupmq",
  label: "GroupMQ",
  workloads: ["ordered", "faulty", "flood", "latency"],
  backlogs: { ordered: 30_000, flood: 20_000 },
  async open({ url, name }) {
    const [{ Queue, Worker }, { Redis }] = await Promise.all([import("groupmq"), import("ioredis")]);
    const redis = new Redis(url, { maxRetriesPerRequest: null });
    const queue = new Queue<Payload>({ redis, namespace: name });
    const bulkQueue = new Queue<Payload>({ redis, namespace: name, autoBatch: { size: IN_FLIGHT } });
    // Every job needs a group. Where no order is asked for, a group for each job would be half as fast.
    const jobOf = (data: Payload) => ({ groupId: data.key, data });
    let worker: InstanceType<typeof Worker<Payload>> | undefined;
    return {
      publish: (data) => queue.add(jobOf(data)),
      publishMany: (payloads) => Promise.all(payloads.map((data) => bulkQueue.add(jobOf(data)))),
      async consume(handle) {
        // Its own retries wait for a scheduler that runs once a second, which is far slower.
        const handler = (job: { data: Payload }) => retryInPlace(handle, job.data);
        worker = new Worker<Payload>({ queue, handler, concurrency: IN_FLIGHT });
        void worker.run();
      },
      async close() {
        await worker?.close(100);
        redis.disconnect();
      },
    };
  },
};

const bullmq: Contender = {
  name: "bullmq",
  label: "BullMQ",
  workloads: ["ordered", "faulty", "flood", "latency"],
  backlogs: { ordered: SERIAL_BACKLOG, flood: 25_000 },
  async open(setup) {
    const [{ Queue, Worker }, { Redis }] = await Promise.all([import("bullmq"), import("ioredis")]);
    const connection = new Redis(setup.url, { maxRetriesPerRequest: null });
    const defaultJobOptions = { removeOnComplete: true };
    const queues = queueNames(setup).map((name) => new Queue(name, { connection, defaultJobOptions }));
    let workers: InstanceType<typeof Worker>[] = [];
    return {
      publish: (data) => queues[queueOf(setup, data)].add("bench", data),
      publishMany(payloads) {
        const batches = queues.map((): { name: string; data: Payload }[] => []);
        for (const data of payloads) batches[queueOf(setup, data)].push({ name: "bench", data });
        return Promise.all(batches.map((jobs, queue) => jobs.length > 0 && queues[queue].addBulk(jobs)));
      },
      async consume(handle) {
        // Its own retries would let the key's next job pass.
        const processor = (job: { data: Payload }) => retryInPlace(handle, job.data);
        const options = { connection, concurrency: setup.ordered ? 1 : IN_FLIGHT };
        workers = queues.map(({ name }) => new Worker(name, processor, options));
      },
      async close() {
        await Promise.all([...workers, ...queues].map((each) => each.close()));
        connection.disconnect();
      },
    };
  },
};

export default {
  /** Durable in the way that JetStream is: written before the answer, and synced in the background. */
  async launch() {
    const server = await RedisServer.launch();
    return { url: server.url, dispose: () => server.dispose() };
  },
  contenders: [lanebus(redis, ON_A_LOG), bullmq, groupmq],
  targets: [
    { workload: "ordered", peer: "redis/groupmq", times: 3 },
    { workload: "faulty", peer: "redis/groupmq", times: 2.5 },
    { workload: "flood", peer: "redis/groupmq", times: 3 },
    { workload: "latency", peer: "redis/groupmq", times: 0.8 },
    { workload: "keyed-latency", peer: "redis/groupmq", peerWorkload: "latency", times: 0.8 },
  ],
} satisfies BrokerBench;
