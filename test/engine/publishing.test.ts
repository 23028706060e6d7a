import { describe, expect, it } from "vitest";
import { z } from "zod";
import { defineEvent } from "../../src/index.ts";
import { Line } from "./faulty-broker.ts";
import {
  fail,
  forever,
  Keyed,
  keysNamed,
  Loose,
  newBus,
  publishSteps,
  range,
  refuses,
  started,
  tick,
  useRig,
  wait,
  watch,
} from "./rig.ts";

useRig();

const step = { key: "a", n: 1 };

async function listening(options: Parameters<typeof started>[1] = {}) {
  const seen: number[] = [];
  const bus = await started((bus) => bus.group("g").on("*", (data) => seen.push((data as typeof step).n)), options);
  return { bus, seen };
}

describe("with an asynchronous schema", () => {
  const checked = (check: (n: number) => Promise<unknown>) =>
    defineEvent("step.checked", {
      schema: z.object({ key: z.string(), n: z.number() }).refine(({ n }) => check(n)),
      key: ({ key }) => key,
    });
  const Slow = checked((n) => wait(100 - 10 * n).then(() => n !== 3));

  it("order is call order, across types, and a refused event holds up nothing", async () => {
    const { bus, seen } = await listening();
    const results = range(6, 1).map((n) => watch(bus.publish(n % 2 ? Slow : Keyed, { key: "a", n })));
    await tick(200);
    expect(seen).toEqual([1, 2, 4, 5, 6]);
    expect(results.map(({ error }) => error?.code)).toEqual(
      range(6, 1).map((n) => (n === 3 ? "INVALID_DATA" : undefined)),
    );
  });

  it("one that never answers times out, and later events go", async () => {
    const { bus, seen } = await listening({ publishTimeout: 1000 });
    const hung = watch(bus.publish(checked(forever), step));
    void bus.publish(Keyed, { key: "a", n: 2 });
    await tick(1001);
    expect(hung.error?.code).toBe("PUBLISH_TIMEOUT");
    expect(seen).toEqual([2]);
  });

  it("stop waits for it", async () => {
    const { seen } = await listening();
    const publisher = newBus();
    const published = watch(publisher.publish(Slow, step));
    void publisher.stop();
    await tick(200);
    expect(published).toEqual({ done: true });
    expect(seen).toEqual([1]);
  });

  it.each([() => fail("offline"), async () => fail("offline")])(
    "one that throws is named as the cause (%#)",
    async (validate) => {
      const Broken = defineEvent("broken", { schema: { "~standard": { version: 1, vendor: "test", validate } } });
      const error = await refuses(() => newBus().publish(Broken, 1), "INVALID_DATA", /offline/);
      expect(error.cause).toEqual(new Error("offline"));
    },
  );
});

describe("batching", () => {
  it("sends concurrent calls together, with no timer's wait and no start()", async () => {
    const transport = new Line();
    await publishSteps(newBus({ transport }), keysNamed(50), 1);
    expect(transport.appends.map((batch) => batch.length)).toEqual([50]);
  });

  it("keeps a key's order when the broker refuses one event and takes the next", async () => {
    let appended = 0;
    const { bus, seen } = await listening({ transport: new Line(undefined, { refuses: () => ++appended % 3 === 1 }) });
    const published = publishSteps(bus, ["a"], 20);
    await tick(5000);
    await published;
    expect(seen).toEqual(range(20, 1));
  });

  it("takes the data and metadata as they are at the call", async () => {
    const { bus, seen } = await listening();
    const data = { key: "a", n: 1 };
    const first = bus.publish(Keyed, data);
    data.n = 2;
    await Promise.all([first, bus.publish(Keyed, data)]);
    await tick();
    expect(seen).toEqual([1, 2]);
  });

  it("fails only the send whose group is unknown", async () => {
    const { bus, seen } = await listening();
    const results = [bus.send("nobody", Keyed, step), bus.send("g", Keyed, { key: "a", n: 2 })].map(watch);
    await tick();
    expect(results.map(({ error }) => error?.code)).toEqual(["UNKNOWN_GROUP", undefined]);
    expect(seen).toEqual([2]);
  });
});

describe("in an outage", () => {
  it.each([false, true])("publish waits, and then goes on in order (connected before: %s)", async (connected) => {
    const transport = new Line();
    const bus = newBus({ transport });
    if (connected) await bus.setup();
    transport.cut();
    const published = watch(publishSteps(bus, ["a"], 5));
    await tick(29_000);
    expect(published.done).toBe(false);
    transport.mend();
    await tick(600);
    expect(published).toEqual({ done: true });
    const seen: number[] = [];
    await started((bus) => bus.group("g", { from: "beginning" }).on(Keyed, ({ n }) => seen.push(n)), { transport });
    expect(seen).toEqual([1, 2, 3, 4, 5]);
  });

  it("publish rejects after 30 s with the cause, and what it rejected is not sent later", async () => {
    const transport = new Line();
    const { bus, seen } = await listening({ transport });
    transport.cut();
    const results = [1, 2].map((n) => watch(bus.publish(Keyed, { key: "a", n })));
    await tick(30_001);
    for (const { error } of results)
      expect(error).toMatchObject({ code: "PUBLISH_TIMEOUT", cause: { code: "UNAVAILABLE" } });
    transport.mend();
    void bus.publish(Keyed, { key: "a", n: 3 });
    await tick(10_000);
    expect(seen).toEqual([3]);
  });

  it("a slow broker that makes progress times nothing out", async () => {
    const bus = newBus({ transport: new Line(undefined, { latency: () => 400 }), publishTimeout: 1000 });
    const published = watch(publishSteps(bus, ["a"], 10));
    await tick(4100);
    expect(published).toEqual({ done: true });
  });

  it("only so much waits, and the rest is refused at once", async () => {
    const transport = new Line();
    const bus = newBus({ transport });
    transport.cut();
    const big = { key: "x".repeat(900_000), n: 1 };
    const first = watch(bus.publish(Loose, big));
    await tick();
    const rest = range(80).map(() => watch(bus.publish(Loose, big)));
    await tick();
    expect(first.done).toBe(false);
    expect(rest.filter(({ error }) => error?.code === "PUBLISH_OVERFLOW")).toHaveLength(6);
  });

  it("stop flushes a long queue while the broker makes progress, until its timeout", async () => {
    const bus = newBus({ transport: new Line(undefined, { latency: () => 400 }) });
    const published = range(100, 1).map((n) => watch(bus.publish(Keyed, { key: "a", n })));
    const stopped = watch(bus.stop());
    await tick(25_000);
    expect(stopped).toEqual({ done: true });
    expect(published[45]).toEqual({ done: true });
    expect(published[99]?.error?.code).toBe("BUS_STOPPED");
  });

  it("stop rejects what still waits, within 5 s", async () => {
    const transport = new Line();
    const { bus } = await listening({ transport });
    transport.cut();
    const [published, stopped] = [bus.publish(Keyed, step), bus.stop()].map(watch);
    await tick(5000);
    expect(stopped).toEqual({ done: true });
    expect(published.error?.code).toBe("BUS_STOPPED");
  });
});

it("begins a chain with a given correlationId, which a handler carries on or replaces", async () => {
  const seen = [];
  const bus = await started((bus) =>
    bus
      .group("g")
      .on(Keyed, async (_, ctx) => {
        await ctx.publish(Loose, step);
        await ctx.publish(Loose, step, { correlationId: "another" });
      })
      .on(Loose, (_, { correlationId, causationId }) => seen.push([correlationId, causationId])),
  );
  await bus.publish(Keyed, step, { id: "first", correlationId: "request-1" });
  await tick(100);
  expect(seen).toEqual([
    ["request-1", "first"],
    ["another", "first"],
  ]);
  await refuses(() => bus.publish(Keyed, step, { correlationId: "" }), "INVALID_OPTION", /correlationId/);
});
