import { describe, expect } from "vitest";
import type { Bus } from "../../src/index.ts";
import { Keyed, latch, publishSteps, until } from "../../src/testing/conformance/rig.ts";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { TcpProxy } from "../support/proxy.ts";
import { FEW, type OnRabbit } from "./rig.ts";

export function describeResets({ scenario, server }: OnRabbit) {
  describe("a reset", () => {
    scenario("whose caller goes away skips nothing, and the group goes on", async (stage) => {
      const seen: number[] = [];
      const mayEnd = latch();
      const bus = await stage.instance(
        (bus) => bus.group("g").on(Keyed, ({ n }) => seen.push(n) && mayEnd.opened),
        FEW,
      );
      await publishSteps(bus, ["a"], 3);
      await until(() => seen.length === 1);
      const caller = stage.bus();
      const reset = caller.resetGroup("g", { from: "now" }).catch((error) => error.code);
      await until(() => !bus.health().ok);
      await caller.stop();
      expect(await reset).toBe("BUS_STOPPED");
      mayEnd.open();
      await until(() => seen.length === 3 && bus.health().ok);
      expect(seen).toEqual([1, 2, 3]);
    });

    scenario("waits until the broker has taken back what a cut-off instance held", async (stage) => {
      await using proxy = await TcpProxy.to(server());
      const seen: number[] = [];
      const define = (bus: Bus) =>
        bus.group("g", { retry: { delay: 60_000 } }).on(Keyed, ({ n }) => {
          seen.push(n);
          if (n === 1) throw new Error("Broken");
        });
      const cutOff = await stage.instance(define, { ...FEW, transport: rabbitmq(proxy.url) });
      const caller = stage.bus();
      await publishSteps(caller, ["a"], 3);
      await until(() => seen.length === 1);
      proxy.swallow({ newOnesToo: true });
      await caller.resetGroup("g", { from: "now" });
      proxy.cut();
      await caller.publish(Keyed, { key: "a", n: 4 });
      await until(() => seen.length === 2 && cutOff.health().ok);
      expect(seen).toEqual([1, 4]);
      await cutOff.stop();
    });
  });
}
