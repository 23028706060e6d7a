import { EventEmitter } from "node:events";
import { afterEach, expect, it, vi } from "vitest";
import { AssignmentController, ownershipLost } from "../../src/kit/assignment.ts";
import { unavailable } from "../../src/port/errors.ts";
import { ConfirmPublisher } from "../../src/transports/rabbitmq/client/confirm-publisher.ts";
import { ManagedConnection } from "../../src/transports/rabbitmq/client/managed-connection.ts";
import { QueueConsumer } from "../../src/transports/rabbitmq/consume/consumer.ts";
import { DelayQueues } from "../../src/transports/rabbitmq/delays/delays.ts";
import { PartitionAssignor } from "../../src/transports/rabbitmq/membership/assignor.ts";
import { resolveOptions } from "../../src/transports/rabbitmq/options.ts";
import { Names } from "../../src/transports/rabbitmq/storage/names.ts";

afterEach(() => void vi.useRealTimers());

const names = new Names("test");
const faults = { set() {}, clear() {} };

/** A connection whose channels agree to everything. As with amqplib's recovery, only they show the heartbeat. */
async function fakeConnection(overrides = {}) {
  const createChannel = async () => {
    const channel = new EventEmitter();
    return Object.assign(channel, {
      connection: { heartbeat: 60 },
      assertQueue: async () => ({ messageCount: 0, consumerCount: 1 }),
      checkQueue: async () => ({ messageCount: 0, consumerCount: 1 }),
      prefetch: async () => {},
      consume: async () => ({ consumerTag: "tag" }),
      close: async () => void channel.emit("close"),
      ...overrides,
    });
  };
  const model = Object.assign(new EventEmitter(), { createChannel, createConfirmChannel: createChannel });
  const connection = new ManagedConnection(resolveOptions({ connection: model } as never), "test", () => {});
  await connection.connect();
  return connection;
}

it("a connection knows the heartbeat of a recovering connection", async () => {
  const connection = await fakeConnection();
  await connection.open();
  expect(connection.heartbeat).toBe(60);
});

it("a call that a lapsed lease interrupts may be tried again, so that it fails no publish", async () => {
  const connection = await fakeConnection({ close: async () => {} });
  const interrupted = connection.use(() => new Promise(() => connection.drop(ownershipLost())));
  await expect(interrupted).rejects.toMatchObject({ code: "UNAVAILABLE" });
});

it("a repair that is cut short is run again before the queue is read", async () => {
  const controller = new AssignmentController(() => {});
  const steps: string[] = [];
  const open = async () => {
    if (steps.push("read") > 1) controller.drain();
    throw Object.assign(new Error("No queue"), { code: 404 });
  };
  const repair = async () => {
    if (steps.push("repair") === 2) throw unavailable("Cut");
  };
  const source = { queue: "q", partition: 0, external: false, prefetch: 1 };
  await new QueueConsumer(
    { services: { connection: { open }, names }, spec: { name: "g" }, faults, repair } as never,
    source,
  ).run(controller);
  expect(steps).toEqual(["read", "repair", "repair", "read"]);
});

it("an instance with nothing to own keeps one round going, however often its channel is lost", async () => {
  vi.useFakeTimers();
  const connection = await fakeConnection();
  const stop = new AbortController();
  const assign = vi.fn();
  const setup = {
    session: { connection, names, publisher: { sendJson: async () => true } },
    group: "g",
    partitions: 0,
    faults,
    assign,
  };
  const assignor = new PartitionAssignor({ ...setup, tier: () => "current" } as never);
  const running = assignor.run(stop.signal, () => {});
  for (let loss = 0; loss < 5; loss++) {
    await vi.advanceTimersByTimeAsync(2000);
    connection.drop(unavailable("Cut"));
  }
  await vi.advanceTimersByTimeAsync(2000);
  assign.mockClear();
  await vi.advanceTimersByTimeAsync(5000);
  expect(assign).toHaveBeenCalledTimes(10);
  stop.abort();
  await running;
});

it("nothing is resent on a new channel until the broker has closed the stalled one", async () => {
  vi.useFakeTimers();
  const channels: EventEmitter[] = [];
  const connection = await fakeConnection({
    close: () => new Promise(() => {}),
    checkQueue(this: EventEmitter) {
      setTimeout(() => this.emit("close"));
      return Promise.reject(Object.assign(new Error("No queue"), { code: 404 }));
    },
    publish(this: EventEmitter) {
      channels.push(this);
    },
  });
  const publisher = new ConfirmPublisher(connection, names);
  const sendAndWait = async () => {
    publisher.send([{ exchange: "e", key: "k", content: Buffer.from("1"), options: {}, token: "t" }]).catch(() => {});
    await vi.advanceTimersByTimeAsync(6000);
  };
  for (let attempt = 0; attempt < 10; attempt++) await sendAndWait();
  expect(channels).toHaveLength(1);
  channels[0]?.emit("close");
  await sendAndWait();
  expect(new Set(channels).size).toBe(2);
});

it("a consuming bus declares every delay level again each minute, and reports one that was gone", async () => {
  vi.useFakeTimers();
  const [assertQueue, report] = [vi.fn(), vi.fn()];
  const channel = { assertQueue, assertExchange: () => ({}), bindExchange() {}, bindQueue() {} };
  let gone = false;
  const connection = await fakeConnection({
    checkQueue: async () => gone && Promise.reject(Object.assign(new Error("No queue"), { code: 404 })),
  });
  const latest = { longestWait: 64 };
  const hold = (work: (held: unknown) => unknown) => work({ channel: { amqp: channel }, value: latest });
  const stop = new AbortController();
  const registry = { latest, hold, ensure: async () => {} };
  const delays = new DelayQueues({ names, connection, report, registry, closed: stop.signal } as never);
  const keeping = delays.keep();
  const countsAfter = async (ms: number) => {
    await vi.advanceTimersByTimeAsync(ms);
    return [assertQueue.mock.calls.filter(([queue]) => queue === names.level(64)).length, report.mock.calls.length];
  };
  expect(await countsAfter(59_000)).toEqual([0, 0]);
  expect(await countsAfter(2000)).toEqual([1, 0]);
  gone = true;
  expect(await countsAfter(60_000)).toEqual([2, 1]);
  stop.abort();
  await keeping;
});
