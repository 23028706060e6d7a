import { readFileSync } from "node:fs";
import { describe, expect, it } from "vitest";
import { arrayDriver, arrays } from "../../examples/driver/arrays.ts";
import { logTransport } from "../../src/driver.ts";
import { Keyed, keysNamed, publishSteps, Rig, statsOf } from "../../src/testing/conformance/rig.ts";
import { conformanceCases } from "../../src/testing/index.ts";
import { MemoryLog } from "../../src/transports/memory/driver.ts";
import { itConforms } from "../support/conformance.ts";

describe("a driver with only the required methods", () => {
  itConforms(arrays, { retains: true, queues: false, delays: false });

  it("has 24 of them, and imports only lanebus/driver", async () => {
    const driver = arrayDriver();
    const reader = await driver.route(0).open(0, AbortSignal.abort());
    const parts = [driver, driver.stateStore, driver.pageStore, driver.route(0), reader, driver.deadLetters("g")];
    expect(parts.flatMap(Object.values).filter((member) => typeof member === "function")).toHaveLength(24);
    const source = readFileSync(new URL("../../examples/driver/arrays.ts", import.meta.url), "utf8");
    expect(source.match(/from ".*"/g)).toEqual([`from "lanebus/driver"`]);
  });

  it("refuses an external group", async () => {
    await using rig = new Rig(arrays());
    const started = rig.instance((bus) => bus.group("g", { external: "orders" }).on("*", () => {}));
    await expect(started).rejects.toMatchObject({ code: "UNSUPPORTED", message: expect.stringMatching(/arrays/) });
  });

  it("counts no backlog on a route that is trimmed to its head", async () => {
    const driver = arrayDriver();
    await using rig = new Rig(logTransport("arrays", () => driver));
    const bus = rig.bus();
    await publishSteps(bus, keysNamed(5), 2);
    await driver.trim({ floors: await driver.heads(17), olderThan: Infinity, memoryBudget: Infinity });
    const late = rig.bus();
    late.group("g", { from: "beginning" }).on(Keyed, () => {});
    await late.setup();
    expect((await statsOf(bus, "g")).backlog).toBe(0);
  });

  it("is refused if its instances would never learn of each other", async () => {
    const driver = arrayDriver();
    Object.assign(driver.stateStore, { leaseTime: Infinity });
    await using rig = new Rig(logTransport("arrays", () => driver));
    await expect(rig.bus().setup()).rejects.toThrow(/finite leaseTime, or signal\(\) and listen\(\)/);
  });
});

describe.each([
  { ability: "queues", cases: 6, hidden: { queue: undefined } },
  {
    ability: "delays",
    cases: 5,
    hidden: { forwardDelayed: undefined, countDelayed: undefined, dropDelayed: undefined },
  },
])("memory without $ability", ({ ability, cases, hidden }) => {
  const without = () => {
    const drivers = new Map<string, MemoryLog>();
    return logTransport("memory", ({ namespace }) => {
      const create = () => new MemoryLog(undefined, () => drivers.delete(namespace));
      if (!drivers.has(namespace)) drivers.set(namespace, Object.assign(create(), hidden));
      return drivers.get(namespace) as MemoryLog;
    });
  };
  itConforms(without, { retains: true, [ability]: false });

  it("swaps the cases that need it for one of refusal", () => {
    const all = conformanceCases({ retains: true });
    expect(conformanceCases({ retains: true, [ability]: false })).toHaveLength(all.length - cases + 1);
  });
});
