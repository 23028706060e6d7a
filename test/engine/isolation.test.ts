import { AsyncLocalStorage } from "node:async_hooks";
import { describe, expect, it, vi } from "vitest";
import { defineEvent, LanebusError, PermanentError, RetryableError } from "../../src/index.ts";
import { fail, Keyed, keysNamed, lettersOf, newBus, publishSteps, started, tick, useRig, wait } from "./rig.ts";

useRig();

describe("an event's async context", () => {
  const tenant = new AsyncLocalStorage<string>();

  it("is empty, whatever other events entered and wherever the bus was started", async () => {
    const seen: [string, unknown][] = [];
    const look = (where: string) => {
      seen.push([where, tenant.getStore()]);
      return true;
    };
    const bus = newBus({
      middleware: {
        async handle(ctx, next) {
          look("middleware");
          tenant.enterWith(ctx.id);
          await next();
        },
        handleBatch: (_, next) => next(),
      },
    });
    const options = { concurrency: 2, retry: { attempts: 2, delay: 5 } };
    bus.group("g", { ...options, filter: () => look("filter"), fallback() {} }).on(Keyed, ({ n }, ctx) => {
      expect(tenant.getStore()).toBe(ctx.id);
      return n === 1 ? undefined : wait(1).then(() => n === 2 && fail());
    });
    const filter = () => look("batch filter") && !tenant.enterWith("filter");
    bus
      .group("batches", { ...options, filter })
      .onBatch(Keyed, () => look("batch") && tenant.enterWith("batch"), { size: 2 });
    await tenant.run("request", () => bus.start());
    await tenant.run("publisher", () => publishSteps(bus, keysNamed(4), 3));
    await tick(1000);
    expect(bus.health().groups).toMatchObject([{ handled: 8, failed: 8, dead: 0 }, { handled: 12 }]);
    expect(seen.filter(([, store]) => store !== undefined)).toEqual([]);
  });

  it("is empty in a listener of its signal, whoever aborts it", async () => {
    const seen: unknown[] = [];
    const bus = await started((bus) =>
      bus.group("g").on(Keyed, ({ key }, { signal }) => {
        tenant.enterWith(key);
        return new Promise((end) => signal.addEventListener("abort", () => end(seen.push(tenant.getStore()))));
      }),
    );
    await publishSteps(bus, ["a", "b"], 1);
    await tick();
    void tenant.run("stopper", () => bus.stop({ timeout: 0 }));
    await tick(10);
    expect(seen).toEqual([undefined, undefined]);
  });

  it("is empty when lanebus was loaded inside a request", async () => {
    vi.resetModules();
    const { inEmptyContext } = await tenant.run("request", () => import("../../src/support/async-context.ts"));
    expect(inEmptyContext(() => tenant.getStore())).toBeUndefined();
  });
});

it("obeys the errors of a second copy of lanebus, and no other error with their codes", async () => {
  vi.resetModules();
  const copy = await import("../../src/errors.ts");
  class NotFound extends copy.PermanentError {
    name = "NotFound";
  }
  const errors = {
    permanent: new copy.PermanentError("no"),
    subclass: new NotFound("no"),
    unbranded: Object.assign(Object.create(NotFound.prototype), { code: "PERMANENT" }),
    retryable: new copy.RetryableError("later", { delay: 5000 }),
    foreign: Object.assign(new Error("bounce"), { code: "PERMANENT" }),
  };
  const calls: string[] = [];
  const bus = await started((bus) =>
    bus.group("g", { retry: { attempts: 2, when: (error) => error !== errors.retryable } }).on(Keyed, ({ key }) => {
      calls.push(key);
      throw errors[key];
    }),
  );
  await publishSteps(bus, Object.keys(errors), 1);
  await tick(4999);
  expect(calls.splice(0).sort()).toEqual(["foreign", "foreign", "permanent", "retryable", "subclass", "unbranded"]);
  await tick(1);
  expect(calls).toEqual(["retryable"]);
  expect(copy.PermanentError).not.toBe(PermanentError);
  const kinds = [LanebusError, PermanentError, RetryableError, NotFound];
  expect(kinds.map((kind) => errors.permanent instanceof kind)).toEqual([true, true, false, false]);
  expect(await lettersOf(bus)).toHaveLength(5);
});

it("reads the data and the options at the call, though the schema is asynchronous", async () => {
  const validate = (value) => wait(5).then(() => ({ value }));
  const Slow = defineEvent("slow", { schema: { "~standard": { version: 1, vendor: "test", validate } } });
  const seen: unknown[] = [];
  const bus = await started((bus) =>
    bus.group("g").on(Slow, (data, { id, key, metadata, lag }) => seen.push({ id, key, metadata, data, lag })),
  );
  const data = { lines: [{ n: 0 }] };
  const options = {
    id: "",
    key: "",
    delay: 0,
    metadata: {
      user: new (class User {
        n = 0;
      })(),
    },
  };
  for (const n of [1, 2, 3]) {
    data.lines[0].n = options.metadata.user.n = n;
    void bus.publish(Slow, data, Object.assign(options, { id: `id${n}`, key: `k${n}`, delay: n * 1000 }));
  }
  for (const n of [1, 2, 3]) {
    await tick(1010);
    expect(seen.splice(0)).toMatchObject([
      { id: `id${n}`, key: `k${n}`, metadata: { user: { n } }, data: { lines: [{ n }] } },
    ]);
  }
});
