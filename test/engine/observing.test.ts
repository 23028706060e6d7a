import { describe, expect, it, vi } from "vitest";
import { type Context, type Hooks, LanebusError, type Middleware } from "../../src/index.ts";
import {
  codes,
  fail,
  Keyed,
  Loose,
  lettersOf,
  publishSteps,
  refuses,
  rig,
  started,
  statusOf,
  tick,
  useRig,
  wait,
} from "./rig.ts";

useRig();

const step = { key: "a", n: 1 };
const HOOKS = ["onEvent", "onAck", "onNack", "onDeadLetter", "onError"];
const hooksOf = (hook: (name: string, ...args: unknown[]) => unknown): Hooks =>
  Object.fromEntries(HOOKS.map((name) => [name, (...args: unknown[]) => hook(name, ...args)]));

/** Step 1 fails twice and is a dead letter; step 2 succeeds. */
async function oneBadOneGood(options: Parameters<typeof started>[1], hooks?: Hooks, message = "boom") {
  const bus = await started(
    (bus) =>
      bus.group("g", { hooks, parkKeys: false, retry: { attempts: 2 } }).on(Keyed, ({ n }) => n === 1 && fail(message)),
    options,
  );
  await publishSteps(bus, ["a"], 2);
  await tick(1000);
  expect(statusOf(bus)).toMatchObject({ handled: 1, failed: 2, dead: 1 });
  return bus;
}

describe("hooks", () => {
  it("tell the bus and the group of each step, and then nothing is logged", async () => {
    const [onBus, onGroup] = [vi.fn(), vi.fn()];
    await oneBadOneGood({ hooks: hooksOf(onBus) }, hooksOf(onGroup));
    const event = (n: number) =>
      expect.objectContaining({
        id: expect.any(String),
        type: Keyed.type,
        key: "a",
        data: { key: "a", n },
        metadata: {},
      });
    const error = new Error("boom");
    const reported = expect.objectContaining({ code: "HANDLER_FAILED", cause: error });
    expect(onBus.mock.calls).toEqual([
      ["onEvent", event(1)],
      ["onNack", event(1), error],
      ["onError", reported, event(1)],
      ["onEvent", event(1)],
      ["onNack", event(1), error],
      ["onDeadLetter", event(1), { reason: "failed", error, attempts: 2 }],
      ["onError", reported, event(1)],
      ["onEvent", event(2)],
      ["onAck", event(2)],
    ]);
    expect(onGroup.mock.calls).toEqual(onBus.mock.calls);
    expect(rig.logs).toEqual([]);
  });

  it.each([
    ["throw", () => fail()],
    ["reject", async () => fail()],
  ])("change nothing when they %s", async (_, hook) => {
    await oneBadOneGood({ hooks: hooksOf(hook) });
    expect(new Set(rig.logs)).toEqual(new Set(["The onError hook threw: boom. Fix the hook."]));
  });

  it("are not awaited", async () => {
    await oneBadOneGood(
      {},
      hooksOf(() => wait(5000)),
    );
    expect(codes()).toEqual(["HANDLER_FAILED", "HANDLER_FAILED"]);
  });
});

describe("logging", () => {
  it("gives a logger the details first, as pino wants them, and keeps its `this`", async () => {
    const logger = {
      lines: [] as unknown[],
      warn(details: object, message: string) {
        this.lines.push(["warn", details, message]);
      },
      error(details: object, message: string) {
        this.lines.push(["error", details, message]);
      },
    };
    await oneBadOneGood({ logger, hooks: undefined });
    const details = {
      err: expect.any(LanebusError),
      group: "g",
      event: { id: expect.any(String), type: Keyed.type, key: "a" },
    };
    expect(logger.lines).toEqual([
      ["warn", details, expect.stringMatching(/failed attempt 1.*boom/)],
      ["error", details, expect.stringMatching(/dead letter.*boom/)],
    ]);
  });

  it("survives a logger that throws", async () => {
    const error = vi.fn(() => fail());
    await oneBadOneGood({ logger: { warn: error, error }, hooks: undefined });
    expect(error).toHaveBeenCalledTimes(2);
  });

  it("goes to the console by default, with the stack, and with no password or control character", async () => {
    const [warn, error] = (["warn", "error"] as const).map((level) =>
      vi.spyOn(console, level).mockImplementation(() => {}),
    );
    const bus = await oneBadOneGood(
      { logger: undefined, hooks: undefined },
      undefined,
      "no postgres://me:s3cret@db\n\u001b[2J\u2028\u202eforged",
    );
    const printed = [...warn.mock.calls, ...error.mock.calls].map((call) => call.join(" "));
    expect(printed).toHaveLength(2);
    for (const text of printed) {
      expect(text).toContain("no postgres://me:***@db\\u000a\\u001b[2J\\u2028\\u202eforged");
      expect(text).toMatch(/\n +at .*observing\.test/);
      expect(text).not.toContain("s3cret");
      expect(text).not.toContain("\u001b");
    }
    expect(JSON.stringify(await lettersOf(bus))).not.toContain("s3cret");
  });
});

describe("middleware", () => {
  it("wraps publish and handle, the first outermost", async () => {
    const trace: string[] = [];
    const layer = (name: string) => async (_: unknown, next: () => Promise<void>) => {
      trace.push(`>${name}`);
      await next();
      trace.push(`<${name}`);
    };
    const middleware = ["1", "2"].map((n) => ({ publish: layer(`p${n}`), handle: layer(`h${n}`) }));
    const bus = await started((bus) => bus.group("g").on(Keyed, () => trace.push("h")), { middleware });
    await bus.publish(Keyed, step, { delay: 5 });
    await tick(5);
    expect(trace.join(" ")).toBe(">p1 >p2 <p2 <p1 >h1 >h2 h <h2 <h1");
  });

  it("keeps call order however slow it is, and lets the key go on past what it stops", async () => {
    const seen: unknown[] = [];
    const publish: Middleware["publish"] = async (event, next) => {
      const { n } = event.data as typeof step;
      await wait(100 - 10 * n);
      event.metadata.n = n;
      if (n === 2) fail();
      if (n !== 4) await next();
    };
    const bus = await started((bus) => bus.group("g").on(Keyed, (_, ctx) => seen.push(ctx.metadata.n)), {
      middleware: { publish },
    });
    const results = Promise.allSettled([1, 2, 3, 4, 5].map((n) => bus.publish(Keyed, { key: "a", n })));
    await tick(200);
    expect(seen).toEqual([1, 3, 5]);
    expect((await results).map(({ status }) => status === "rejected")).toEqual([false, true, false, false, false]);
  });

  it.each<[string, Middleware["handle"], () => unknown]>([
    ["throws", () => fail(), () => {}],
    ["forgets to await a handler that fails later", (_, next) => void next(), () => wait(5).then(() => fail())],
    ["forgets to await a handler that rejects at once", async (_, next) => void next(), async () => fail()],
    ["forgets to await a handler that throws at once", (_, next) => void next(), () => fail()],
    ["forgets to await, and outlasts the handler", (_, next) => void next() ?? wait(5), () => fail()],
  ])("fails the attempt when it %s", async (_, handle, handler) => {
    for (const middleware of [[{ handle }], [{ handle }, { handle }]]) {
      const bus = await started(
        (bus) => bus.group("g", { parkKeys: false, retry: { attempts: 1 } }).on(Keyed, handler),
        { middleware },
      );
      await bus.publish(Keyed, step);
      await tick(10);
      expect(statusOf(bus)).toMatchObject({ handled: 0, dead: 1 });
      await bus.stop();
    }
  });

  it("acks when it catches the handler's error", async () => {
    const middleware: Middleware = { handle: (_, next) => next().catch(() => {}) };
    const bus = await started((bus) => bus.group("g").on(Keyed, () => fail()), { middleware });
    await bus.publish(Keyed, step);
    await tick();
    expect(statusOf(bus)).toMatchObject({ handled: 1, failed: 0 });
  });

  it("may call next only once", async () => {
    const bus = await started(() => {}, { middleware: { publish: (_, next) => next().then(next) } });
    await refuses(() => bus.publish(Keyed, step), "INVALID_STATE", /twice/);
  });
});

it("gives handlers a context whose publish and send carry the correlation on", async () => {
  const seen: Context[] = [];
  const bus = await started(
    (bus) =>
      bus.group("g").on("step.*", (_, ctx) => {
        const { publish, send } = ctx;
        seen.push(ctx);
        return seen.length === 1 ? publish(Loose, step) : seen.length === 2 && send("g", Loose, step);
      }),
    { service: "tickets" },
  );
  expect(await bus.publish(Keyed, step, { id: "first", metadata: { user: 7 } })).toEqual({ id: "first" });
  await tick();
  const time = new Date().toISOString();
  expect(seen).toMatchObject([
    { id: "first", type: Keyed.type, key: "a", time, source: "tickets", metadata: { user: 7 }, attempt: 1, group: "g" },
    { correlationId: "first", causationId: "first", key: undefined },
    { correlationId: "first", causationId: seen[1].id },
  ]);
  expect(seen[0]).toMatchObject({ correlationId: "first", causationId: undefined });
  expect(seen[0].raw).toMatchObject({ type: Keyed.type });
});
