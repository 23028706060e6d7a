import { ignore } from "../../../support/async.ts";
import { withLock } from "../client/lock.ts";
import { levelsTo } from "../delays/levels.ts";
import { InstanceCounter } from "../membership/instance-counter.ts";
import type { Services } from "../services.ts";
import { LAYOUT_KEY, STARTS_KEY } from "../state/layout.ts";

/**
 * AMQP lists nothing, so this names all that a namespace can have. A relay's exchanges go with the main one. The layout
 * goes last, since it is what says that the namespace exists.
 */
export function deleteNamespace(services: Services): Promise<void> {
  const { connection, names, registry } = services;
  return withLock(connection, names.setupLock, async ({ amqp }) => {
    // A bus that connects from now on waits for the lock, and then declares a new namespace.
    await amqp.deleteExchange(names.whole);
    for (const { name } of (await registry.read()).groups) await registry.delete(name);
    for (const name of (await registry.read()).deletedNames ?? []) {
      // These expire by themselves, so one on a node that is down is no reason to fail.
      await new InstanceCounter(services, name).delete().catch(ignore);
    }
    // From the top, so that no level is left sending to one that is gone. The lowest is where delays come out.
    for (const wait of [0, ...levelsTo(Infinity)].reverse()) {
      await amqp.deleteQueue(names.level(wait));
      await amqp.deleteExchange(names.level(wait));
    }
    for (const exchange of [names.copies, names.standIn, names.events, names.control]) {
      await amqp.deleteExchange(exchange);
    }
    for (const key of [STARTS_KEY, LAYOUT_KEY]) await amqp.deleteQueue(names.own(key));
  });
}
