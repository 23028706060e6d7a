import { describe, expect, it } from "vitest";
import type { Context, GroupOptions, Handler } from "../../src/index.ts";
import type { Step } from "../../src/testing/conformance/rig.ts";
import {
  codes,
  fail,
  forever,
  Keyed,
  lettersOf,
  publishSteps,
  rig,
  started,
  statsOf,
  statusOf,
  tick,
  useRig,
  wait,
} from "./rig.ts";

useRig();

/** Publishes two steps of one key, and records each call's context. */
async function twoSteps(options: GroupOptions, handler: Handler<Step>) {
  const calls: Context<Step>[] = [];
  const bus = await started((bus) =>
    bus.group("g", options).on(Keyed, (data, ctx) => {
      calls.push(ctx);
      return handler(data, ctx);
    }),
  );
  await publishSteps(bus, ["a"], 2);
  await tick();
  return { bus, calls, seen: () => calls.map(({ data, attempt }) => `${data.n}#${attempt}`) };
}

describe("timeout", () => {
  it("aborts the signal, fails the attempt, and holds the key until the handler ends", async () => {
    const { bus, calls, seen } = await twoSteps(
      { timeout: 1000, parkKeys: false, retry: { attempts: 1 } },
      ({ n }) => n === 1 && wait(5000),
    );
    await tick(999);
    expect(calls[0].signal.aborted).toBe(false);
    await tick(1);
    expect(calls[0].signal.reason.code).toBe("HANDLER_TIMEOUT");
    await tick(3999);
    expect(seen()).toEqual(["1#1"]);
    await tick(2);
    expect(seen()).toEqual(["1#1", "2#1"]);
    expect(await lettersOf(bus)).toMatchObject([{ reason: "failed", error: { code: "HANDLER_TIMEOUT" } }]);
  });

  it("holds the key 30 s more at most, and ignores a later rejection", async () => {
    const { bus, seen } = await twoSteps(
      { timeout: 1000, retry: { delay: () => 10 } },
      ({ n }, { attempt }) => n === 1 && attempt === 1 && wait(40_000).then(() => fail()),
    );
    await tick(31_000);
    expect(seen()).toEqual(["1#1"]);
    await tick(20_000);
    expect(seen()).toEqual(["1#1", "1#2", "2#1"]);
    expect(statusOf(bus)).toMatchObject({ handled: 2, failed: 1 });
  });

  it("counts from the handler's turn, and never aborts one that has finished", async () => {
    const { bus, calls } = await twoSteps({ timeout: 1000 }, () => wait(900));
    await tick(5000);
    expect(calls.map(({ signal }) => signal.aborted)).toEqual([false, false]);
    expect(statusOf(bus)).toMatchObject({ handled: 2, failed: 0 });
  });

  it("is none by default, but a handler that runs over a minute is logged once", async () => {
    const { calls } = await twoSteps({}, forever);
    await tick(59_000);
    expect(rig.logs).toEqual([]);
    await tick(600_000);
    expect(rig.logs).toEqual([expect.stringMatching(/step\.keyed.*"g".*over a minute/)]);
    expect(calls.map(({ signal }) => signal.aborted)).toEqual([false]);
  });
});

describe("manual acks", () => {
  it("holds the key until ctx.ack(), which may come after the handler returns", async () => {
    const { bus, calls, seen } = await twoSteps({ ack: "manual" }, () => {});
    await tick(29_000);
    expect(seen()).toEqual(["1#1"]);
    const { ack } = calls[0];
    ack();
    ack();
    await tick(1);
    expect(seen()).toEqual(["1#1", "2#1"]);
    expect(await statsOf(bus, "g")).toMatchObject({ backlog: 1 });
  });

  it("fails the attempt after 30 s by default, and takes no ack from an attempt that is over", async () => {
    const { bus, calls, seen } = await twoSteps({ ack: "manual" }, () => {});
    await tick(29_999);
    expect(codes()).toEqual([]);
    await tick(200);
    calls[0].ack();
    await tick(1);
    expect(seen()).toEqual(["1#1", "1#2"]);
    expect(rig.errors).toMatchObject([{ cause: { code: "ACK_TIMEOUT" } }]);
    expect(await statsOf(bus, "g")).toMatchObject({ backlog: 2 });
  });

  it("retries a handler that throws without waiting for ackWait", async () => {
    const { seen } = await twoSteps({ ack: "manual" }, (_, ctx) => (ctx.attempt === 1 ? fail() : ctx.ack()));
    await tick(300);
    expect(seen()).toEqual(["1#1", "1#2", "2#1", "2#2"]);
  });

  it("keeps the key while a handler runs on after its ack, and only reports its failure", async () => {
    const { bus, seen } = await twoSteps({ ack: "manual", ackWait: 50 }, async (_, ctx) => {
      ctx.ack();
      await wait(100);
      fail();
    });
    await tick(99);
    expect(seen()).toEqual(["1#1"]);
    await tick(1000);
    expect(seen()).toEqual(["1#1", "2#1"]);
    expect(codes()).toEqual(["HANDLER_FAILED", "HANDLER_FAILED"]);
    expect(await statsOf(bus, "g")).toMatchObject({ backlog: 0, dead: 0 });
  });

  it("needs no ack for a filtered event or from a fallback", async () => {
    const { bus } = await twoSteps(
      { ack: "manual", retry: { attempts: 1 }, filter: ({ data }) => (data as Step).n === 2, fallback() {} },
      () => fail(),
    );
    await tick(1);
    expect(await statsOf(bus, "g")).toMatchObject({ backlog: 0, dead: 0 });
  });

  it("does nothing in a group that acks by itself", async () => {
    const { seen } = await twoSteps({}, (_, ctx) => {
      ctx.ack();
      if (ctx.attempt === 1) fail();
    });
    await tick(300);
    expect(seen()).toEqual(["1#1", "1#2", "2#1", "2#2"]);
  });
});
