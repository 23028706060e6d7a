import { createServer, type RequestListener } from "node:http";
import type { AddressInfo } from "node:net";
import { type Bus, createBus, defineEvent, memory, PermanentError } from "lanebus";
import { onTestFinished } from "vitest";
import { range, until } from "../../src/testing/conformance/rig.ts";

export const Ticket = defineEvent<{ id: string; note?: string; version?: number }>("ticket.updated", {
  key: ({ id }) => id,
});

export function newBus(transport = memory(), service = "shop") {
  const bus = createBus({ transport, service, hooks: { onError() {} } });
  onTestFinished(() => bus.stop({ timeout: 0 }));
  return bus;
}

/** A group "orders" that has given up on tickets t0, t1 and so on. From then on it handles everything. */
export async function withDeadLetters(count: number, bus = newBus()) {
  const handled: string[] = [];
  let broken = true;
  bus.group("orders").on(Ticket, ({ id }) => {
    if (broken) throw new PermanentError(Number(id.slice(1)) % 2 ? "card declined" : "sold out");
    handled.push(id);
  });
  await bus.start();
  await Promise.all(range(count).map((index) => bus.publish(Ticket, { id: `t${index}` })));
  const dead = () => bus.deadLetters("orders").count();
  await until(async () => (await dead()) === count);
  broken = false;
  return { bus, handled, dead };
}

/** The same bus, with counts of what the dashboard asks of it, and a way to make `stats` fail. */
export function watched(bus: Bus) {
  const seen = { stats: 0, tails: 0, openTails: 0, failure: undefined as Error | undefined };
  const view = {
    deadLetters: (group) => bus.deadLetters(group),
    describe: () => bus.describe(),
    async stats() {
      seen.stats++;
      if (seen.failure) throw seen.failure;
      return bus.stats();
    },
    async tail(pattern, options) {
      seen.tails++;
      seen.openTails++;
      const events = await bus.tail(pattern, options);
      return (async function* () {
        yield* events;
        seen.openTails--;
      })();
    },
  } as Bus;
  return { bus: view, seen };
}

export async function listen(listener: RequestListener) {
  const server = createServer(listener);
  await new Promise<void>((resolve) => server.listen(0, "127.0.0.1", resolve));
  onTestFinished(() => void server.close().closeAllConnections());
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}
