import { describe, expect } from "vitest";
import type { Transport } from "../../src/port/transport.ts";
import { Keyed, keysNamed, Loose, publishSteps, statsOf, until } from "../../src/testing/conformance/rig.ts";
import { RabbitConnection } from "../../src/transports/rabbitmq/connection.ts";
import { resolveOptions } from "../../src/transports/rabbitmq/options.ts";
import { Names } from "../../src/transports/rabbitmq/storage/names.ts";
import { FEW, type OnRabbit } from "./rig.ts";

export function describeUpkeep({ scenario, server }: OnRabbit) {
  const checkingOften = (): Transport => ({
    name: "RabbitMQ",
    open: (settings) => RabbitConnection.open({ ...resolveOptions(server().url), checkInterval: 500 }, settings),
  });
  const resource = (queue: string) => `rabbit_misc:r(<<"/">>, queue, <<"${queue}">>)`;
  /** Leaves a queue as the broker's fault does: with a leader, and no dead-letter worker. */
  const stopWorker = (queue: string) =>
    server().ctl(
      "eval",
      `[ok] = [supervisor:terminate_child(rabbit_fifo_dlx_sup, P) || {_, P, _, _} <- supervisor:which_children(rabbit_fifo_dlx_sup), lists:member(${resource(queue)}, tuple_to_list(sys:get_state(P)))].`,
    );
  const startWorker = (queue: string) =>
    server().ctl("eval", `{ok, _} = supervisor:start_child(rabbit_fifo_dlx_sup, [${resource(queue)}]).`);

  describe("what the broker does not tell", () => {
    scenario("a journal that does not answer fails health, and its group goes on when it does", async (stage) => {
      const journal = new Names(stage.namespace).ofGroup("g", "journal");
      const tell = (what: string) => server().ctl("eval", `sys:${what}('%2F_${journal}').`);
      const seen: number[] = [];
      const bus = await stage.instance((bus) => bus.group("g").on(Keyed, ({ n }) => seen.push(n)), FEW);
      await tell("suspend");
      await bus.publish(Keyed, { key: "a", n: 1 });
      await until(() => !bus.health().ok).finally(() => tell("resume"));
      expect(stage.errors.map(({ message }) => message).join()).toContain(`"${journal}" did not answer`);
      await until(() => seen.length === 1 && bus.health().ok);
    });

    scenario("a level that stops is reported until it moves, and one that only waits is not", async (stage) => {
      const seen: number[] = [];
      const bus = await stage.instance((bus) => bus.group("g").on(Loose, ({ n }) => seen.push(n)), {
        ...FEW,
        transport: checkingOften(),
      });
      const level = (wait: number) => new Names(stage.namespace).own(`wait/${wait}`);
      const stalled = () =>
        bus
          .health()
          .problems.join()
          .match(/(?<=@wait\/)\d+/g)
          ?.join();
      await bus.publish(Loose, { key: "", n: 0 }, { delay: 131_072 });
      // The longer is empty, so there is no need to wait for as long as it would hold an event.
      const stopped = [64, 65_536];
      await Promise.all(stopped.map((wait) => stopWorker(level(wait))));
      await bus.publish(Loose, { key: "", n: 1 }, { delay: 64 });
      await until(() => stalled() === stopped.join() && stage.codes().includes("BROKER_REFUSED"), stalled);
      expect([bus.health().ok, seen]).toEqual([false, []]);
      await bus.publish(Loose, { key: "", n: 2 });
      await until(() => seen.length === 1);

      await Promise.all(stopped.map((wait) => startWorker(level(wait))));
      await until(() => bus.health().ok && seen.length === 2, stalled);
      expect(seen).toEqual([2, 1]);
      expect(await statsOf(bus, "g")).toMatchObject({ dead: 0 });
    });

    scenario("a publisher reports and restores a queue of a group that is not running", async (stage) => {
      const publisher = stage.bus({ ...FEW, transport: checkingOften() });
      await (await stage.instance((bus) => bus.group("g").on(Keyed, () => {}), FEW)).stop();
      await publisher.start();
      const queue = new Names(stage.namespace).ofGroup("g", 1);
      await server().withChannel((channel) => channel.deleteQueue(queue));
      await until(() => stage.codes().includes("RESOURCE_LOST"));
      // This waits for the layout's lock, and so for the repair.
      await publisher.stats();
      await publishSteps(publisher, keysNamed(8), 1);
      await until(async () => (await statsOf(publisher, "g")).backlog === 8);
      expect(stage.codes()).toEqual(["RESOURCE_LOST"]);
    });
  });
}
