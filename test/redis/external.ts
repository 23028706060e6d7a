import { afterAll, beforeAll, expect, it } from "vitest";
import { type Bus, type Context, PermanentError } from "../../src/index.ts";
import { ascending, Rig, range, statsOf, until, untilDead, untilSettled } from "../../src/testing/conformance/rig.ts";
import { type RedisMessage, redis } from "../../src/transports/redis/index.ts";
import { expectParkingOnSource } from "../scenarios/source-parking.ts";
import { RedisServer } from "../support/redis-server.ts";

export function externalCases() {
  let server: RedisServer;
  beforeAll(async () => {
    server = await RedisServer.launch();
  });
  afterAll(() => server.dispose());

  /** The stream has the name of the namespace. */
  async function onStream() {
    const rig = new Rig(redis(server.url));
    const external = rig.namespace;
    await server.call("XGROUP", "CREATE", external, "theirs", "$", "MKSTREAM");
    const add = (...fields: (string | number | Buffer)[]) => server.call("XADD", external, "*", ...fields);
    return Object.assign(rig, { external, add });
  }

  it("gives an entry's fields as data, and as they came after a replay", async () => {
    await using rig = await onStream();
    const { external } = rig;
    await rig.add("n", "before");
    const calls: Context[] = [];
    const data: unknown[] = [];
    const bus = await rig.consumer<unknown>("*", { external }, (fields, ctx) => {
      data.push(fields);
      if (calls.push(ctx) === 1) throw new PermanentError("No");
    });
    const bytes = Buffer.from([0xff, 0x00]);
    const id = await rig.add("type", "order.paid", "name", "größe", "bytes", bytes);
    await untilDead(bus, "g", 1);
    await bus.deadLetters("g").replay("all");
    await until(() => calls.length === 2);
    const fields = { type: "order.paid", name: "größe", bytes };
    for (const ctx of calls)
      expect([ctx.id, ctx.type, ctx.raw]).toEqual([
        `${external}:${id}`,
        "order.paid",
        { stream: external, id, fields },
      ]);
    expect(data[0]).toEqual({ ...fields, bytes: ["/wA="] });
    await bus.deleteGroup("g");
    expect(await server.call("XLEN", external)).toBe(2);
    expect(await server.call<string[][]>("XINFO", "GROUPS", external)).toMatchObject([
      expect.arrayContaining(["theirs"]),
    ]);
  });

  it.each(["with", "without"])("counts, shares out and resets a stream, %s a key", async (kind) => {
    await using rig = await onStream();
    const { external } = rig;
    const ids = ["0-1", "7-0", "1600000000000-0", "1600000000000-4095", "1700000000000-1"];
    for (const [n, id] of ids.entries()) await server.call("XADD", external, id, "n", n);
    const heard: number[] = [];
    const options = { external, from: "beginning", ...(kind === "with" && { key: () => "k" }) } as const;
    const define = (bus: Bus) => bus.group("g", options).on("*", (data) => heard.push(Number(Object(data).n)));
    const bus = rig.bus();
    define(bus);
    await bus.setup();
    expect((await statsOf(bus, "g")).backlog).toBe(5);
    await Promise.all([bus.start(), rig.instance(define)]);
    await rig.add("n", 5);
    await until(() => heard.length >= 6);
    await untilSettled(bus, "g");
    await bus.resetGroup("g", { from: new Date(1_650_000_000_000) });
    await until(() => heard.length >= 8);
    await untilSettled(bus, "g");
    expect(kind === "with" ? heard : ascending(heard)).toEqual(
      kind === "with" ? [...range(6), 4, 5] : [...range(5), 4, 5, 5],
    );
  });

  it.each(["with", "without"])("takes no counter for a time, %s a key", async (kind) => {
    await using rig = await onStream();
    const { external } = rig;
    await server.call("XADD", external, "17-0", "n", 1);
    const heard: string[] = [];
    const options = { external, from: "beginning", ttl: 60_000, ...(kind === "with" && { key: () => "k" }) } as const;
    const bus = rig.bus();
    bus.group("g", options).on("*", (_, { id }) => heard.push(id));
    await bus.setup();
    await expect(bus.resetGroup("g", { from: new Date() })).rejects.toThrow(/are counters.*in place of a date/);
    const { backlog, age } = await statsOf(bus, "g");
    expect([backlog, age]).toEqual([1, undefined]);
    await bus.start();
    await untilSettled(bus, "g");
    expect(heard).toEqual([`${external}:17-0`]);
  });

  it("parks a key", async () => {
    await using rig = await onStream();
    const { external } = rig;
    const script = "for i = 1, #ARGV do redis.call('XADD', KEYS[1], '*', 'step', ARGV[i]) end";
    const decode = (raw: unknown) => ({ data: JSON.parse(String((raw as RedisMessage).fields.step)) });
    const raw = await expectParkingOnSource(
      (define) => rig.instance(define),
      { external, decode },
      async (steps) => {
        // From Redis 7.2 a script's entries share one millisecond, which holds only 4,096 positions.
        const texts = steps.map((step) => JSON.stringify(step));
        while (texts.length > 0) await server.call("EVAL", script, 1, external, ...texts.splice(0, 2000));
      },
    );
    expect(raw).toMatchObject({ stream: external, fields: { step: '{"key":"parked","n":3}' } });
  });

  it("refuses a key that is no stream, and is unhealthy at an id that it cannot follow", async () => {
    await using rig = await onStream();
    const refused = rig.consumer("*", { external: "missing" }, () => {});
    await expect(refused).rejects.toThrow('Redis has no stream "missing"');
    const heard: unknown[] = [];
    const bus = await rig.consumer("*", { external: rig.external, key: () => "k" }, (data) => heard.push(data));
    await server.call("XADD", rig.external, "1-4096", "n", 1);
    await until(() => /1-4096, which lanebus cannot follow/.test(bus.health().problems.join()));
    expect(heard).toEqual([]);
  });
}
