import fs, { existsSync, mkdtempSync, readdirSync, rmdirSync } from "node:fs";
import { syncBuiltinESMExports } from "node:module";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { Message } from "amqplib";
import fc from "fast-check";
import { afterEach, describe, expect, it, vi } from "vitest";
import { range } from "../../src/testing/conformance/rig.ts";
import type { ManagedChannel } from "../../src/transports/rabbitmq/client/managed-channel.ts";
import { Acks } from "../../src/transports/rabbitmq/consume/acks.ts";
import { DiskBuffer } from "../../src/transports/rabbitmq/consume/disk-buffer.ts";
import { waitsOf } from "../../src/transports/rabbitmq/delays/levels.ts";
import { shareOf } from "../../src/transports/rabbitmq/membership/shares.ts";
import { resolveOptions } from "../../src/transports/rabbitmq/options.ts";
import { RabbitAppender } from "../../src/transports/rabbitmq/publish/appender.ts";
import { Names } from "../../src/transports/rabbitmq/storage/names.ts";

afterEach(() => {
  vi.useRealTimers();
  vi.unstubAllEnvs();
  vi.restoreAllMocks();
  syncBuiltinESMExports();
});

describe("the options of rabbitmq()", () => {
  it("read a cluster's URLs, with their logins, vhosts and ports", () => {
    const { nodes } = resolveOptions("amqp://a%40b:p%2Cw,d@one/shop%2Feu, amqps://[::1]?heartbeat=9");
    expect(nodes.map(({ address }) => address)).toMatchObject([
      { protocol: "amqp", hostname: "one", port: 5672, username: "a@b", password: "p,w,d", vhost: "shop%2Feu" },
      { protocol: "amqps", hostname: "::1", port: 5671, vhost: "%2F", heartbeat: 9 },
    ]);
  });

  it("fall back on AMQP_URL, and on nothing else", () => {
    vi.stubEnv("AMQP_URL", "amqp://there");
    expect(resolveOptions({ tls: true }).nodes[0]?.address).toMatchObject({ hostname: "there", protocol: "amqps" });
    vi.stubEnv("AMQP_URL", "");
    expect(() => resolveOptions()).toThrow(/no address.*AMQP_URL/);
  });

  it.each([
    ["localhost", /not valid/],
    ["http://me:hunter2@host", /not valid/],
    ["amqp://me:12/hunter2@host", /percent-encode/],
    ["amqp://me:12#hunter2@host", /percent-encode/],
    ["amqp://me:12?hunter2@host", /percent-encode/],
    ["amqp://me:hunter2@host?heartbeet=5", /takes: heartbeat/],
    [{ url: [] }, /"url"/],
    [{ url: "amqp://host", password: "hunter2" }, /needs a user/],
    [{ url: "amqp://host", prefetch: 1 }, /no option "prefetch"/],
    [{ url: "amqp://host", consumerTimeout: 30 }, /"consumerTimeout"/],
    [{ url: "amqp://host", maxUnacked: 10 }, /"maxUnacked"/],
    [{ url: "amqp://host", queueExpiry: 28 }, /"queueExpiry"/],
    [{ connection: Promise.resolve() }, /an amqplib connection/],
    [{ connection: { createChannel() {} }, vhost: "shop" }, /not both/],
  ])("refuse %j", (options, message) => {
    const resolve = () => resolveOptions(options as never);
    expect(resolve).toThrow(message);
    expect(resolve).not.toThrow(/hunter2/);
  });
});

it("shares cover every partition once and evenly, and a new instance moves only its own", () => {
  for (const partitions of [1, 5, 16, 33]) {
    for (const instances of range(36, 1)) {
      const shares = range(instances).map((rank) => shareOf(rank, instances, partitions));
      const sizes = shares.map(({ length }) => length);
      expect(shares.flat().sort((a, b) => a - b)).toEqual(range(partitions));
      expect(Math.max(...sizes) - Math.min(...sizes)).toBeLessThanOrEqual(1);
      for (const rank of range(instances))
        expect(shares[rank]).toEqual(expect.arrayContaining(shareOf(rank, instances + 1, partitions)));
    }
  }
});

it("a delay's waits add up to no less than it, to little more, and to no less than a shorter one's", () => {
  const totalOf = (delay: number) => waitsOf(delay).reduce((sum, wait) => sum + wait, 0);
  const delays = fc.oneof(fc.double({ min: 0.001, max: 397 * 86_400_000, noNaN: true }), fc.nat(20_000));
  fc.assert(
    fc.property(delays, fc.nat(300), (delay, more) => {
      expect(totalOf(delay)).toBeGreaterThanOrEqual(delay);
      expect(totalOf(delay)).toBeLessThanOrEqual(delay + Math.max(16, Math.min(delay / 32, 256)));
      expect(totalOf(delay)).toBeLessThanOrEqual(totalOf(delay + more));
    }),
    { numRuns: 2000 },
  );
  expect([1000, 2000, 5000].map(waitsOf)).toEqual([[1024], [2048], [4096, 1024]]);
});

it("a retry is counted for as long as its rounded delay lasts", async () => {
  vi.useFakeTimers();
  const session = { names: new Names("default"), publisher: { send: async () => [undefined] } };
  const registry = { latest: { groups: [{ name: "g" }] } };
  const appender = new RabbitAppender({ ...session, registry, clock: { now: Date.now } } as never);
  vi.spyOn(appender.delays, "extendTo").mockResolvedValue();
  await appender.append([
    { type: "t", body: "{}", token: "e1", to: "g", note: "n", delay: 8000, partition: undefined },
  ]);
  const countAfter = (ms: number) => vi.advanceTimersByTime(ms) && appender.retrying.get("g");
  expect([countAfter(8191), countAfter(1)]).toEqual([1, 0]);
});

it("acks settle exactly what was acked, and never a delivery before an earlier one that was acked sooner", () => {
  vi.useFakeTimers();
  const message = (deliveryTag: number) => ({ fields: { deliveryTag } }) as Message;
  const tags = range(40, 1);
  const plan = fc.tuple(fc.shuffledSubarray(tags), fc.infiniteStream(fc.constantFrom(0, 0, 25, 200)));
  fc.assert(
    fc.property(plan, ([order, pauses]) => {
      const outstanding = new Set(tags);
      const acked: number[] = [];
      const ack = ({ fields: { deliveryTag } }: Message, multiple = false) => {
        // The broker closes the channel over a tag that it does not hold.
        expect(outstanding).toContain(deliveryTag);
        const settled = multiple ? [...outstanding].filter((tag) => tag <= deliveryTag) : [deliveryTag];
        for (const tag of settled) outstanding.delete(tag);
        expect(acked).toEqual(expect.arrayContaining(settled));
        const sooner = acked.slice(0, acked.indexOf(deliveryTag));
        expect(sooner.filter((tag) => tag < deliveryTag && outstanding.has(tag))).toEqual([]);
      };
      const sent: Parameters<typeof ack>[] = [];
      const channel = { ack: (...call: Parameters<typeof ack>) => sent.push(call) };
      const pass = (ms: number) => {
        vi.advanceTimersByTime(ms);
        for (const call of sent.splice(0)) ack(...call);
      };
      const acks = new Acks({ amqp: channel, ended: new AbortController().signal } as unknown as ManagedChannel, 1000);
      for (const tag of tags) acks.received(message(tag));
      for (const tag of order) {
        acked.push(tag);
        acks.ack(message(tag));
        pass(pauses.next().value);
      }
      pass(1000);
      expect([...outstanding]).toEqual(tags.filter((tag) => !order.includes(tag)));
    }),
  );
});

describe("a disk buffer", () => {
  function openBuffer() {
    const ending = new AbortController();
    const errors: Error[] = [];
    const channel = { ended: ending.signal, close: async (reason) => ending.abort(reason) } as ManagedChannel;
    const buffer = new DiskBuffer(channel, 1, (error) => errors.push(error));
    return { buffer, errors, ended: ending.signal, end: () => ending.abort() };
  }

  const openFiles = () => (existsSync("/dev/fd") ? readdirSync("/dev/fd").length : 0);

  it("gives back every body in order, and leaves no file, named or open", () => {
    const folder = mkdtempSync(join(tmpdir(), "lanebus-buffer-"));
    vi.stubEnv("TMPDIR", folder);
    const before = openFiles();
    const steps = fc.array(fc.constantFrom("shift", "shift", 0, 7, 600, 3_000_000), { maxLength: 30, size: "max" });
    fc.assert(
      fc.property(steps, (sizes) => {
        const { buffer, errors, end } = openBuffer();
        const expected: Buffer[] = [];
        for (const [index, size] of sizes.entries()) {
          if (size !== "shift") {
            expected.push(Buffer.alloc(size, `${index},`));
            buffer.push({ content: expected.at(-1) } as Message);
          } else if (expected.length > 0) expect(buffer.shift()?.content.equals(expected.shift() as Buffer)).toBe(true);
        }
        expect([buffer.length, errors, readdirSync(folder)]).toEqual([expected.length, [], []]);
        end();
      }),
      { numRuns: 40 },
    );
    expect(openFiles()).toBe(before);
    rmdirSync(folder);
  });

  it("keeps bodies in memory if it cannot write, and says so once", () => {
    vi.stubEnv("TMPDIR", join(tmpdir(), "lanebus-no-such-folder"));
    const { buffer, errors } = openBuffer();
    const bodies = range(4).map((n) => Buffer.alloc(2000, n));
    for (const content of bodies) buffer.push({ content } as Message);
    expect(bodies.map(() => buffer.shift()?.content)).toEqual(bodies);
    expect(errors).toMatchObject([{ message: expect.stringContaining("TMPDIR") }]);
  });

  it("spoils no body if the disk fills partway through one", () => {
    const before = openFiles();
    const { buffer, errors } = openBuffer();
    const bodies = range(5).map((n) => Buffer.alloc(2000, n));
    const write = fs.writeSync;
    let room = 5000;
    vi.spyOn(fs, "writeSync").mockImplementation(((file: number, bytes: Buffer, from: number) => {
      if (room === 0) throw new Error("ENOSPC");
      const written = write(file, bytes, from, Math.min(room, 700, bytes.length - from));
      room -= written;
      return written;
    }) as typeof write);
    syncBuiltinESMExports();
    for (const content of bodies) buffer.push({ content } as Message);
    expect(bodies.map(() => buffer.shift()?.content)).toEqual(bodies);
    expect([errors, openFiles()]).toMatchObject([[{ message: expect.stringContaining("ENOSPC") }], before]);
  });

  it("ends its channel, and gives nothing more, if it cannot read a body", () => {
    const before = openFiles();
    const { buffer, ended } = openBuffer();
    for (const n of range(3)) buffer.push({ content: Buffer.alloc(2000, n) } as Message);
    buffer.shift();
    vi.spyOn(fs, "readSync").mockReturnValueOnce(1);
    syncBuiltinESMExports();
    expect([buffer.shift(), buffer.shift(), openFiles()]).toEqual([undefined, undefined, before]);
    expect(ended.reason.message).toMatch(/cut short/);
  });
});
