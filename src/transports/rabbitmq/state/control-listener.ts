import type { Message } from "amqplib";
import { onAbort } from "../../../support/async.ts";
import { sleep } from "../../../support/time.ts";
import { translate } from "../client/errors.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import type { Services } from "../services.ts";
import { listenTo, REBALANCE_KEY, STATS_KEY, tell } from "./control.ts";
import { LAYOUT_KEY, type Layout } from "./layout.ts";
import { parseRecord } from "./record-queue.ts";

const RETRY_PAUSE = 250;

/**
 * Lets a consuming bus hear from the others: of a new layout, of a group whose instances have changed, and of a call
 * of `stats`, which `instanceStats` answers. Once this resolves, no change of the layout is missed.
 */
export function listenToControl(
  services: Services,
  rebalance: (group: string) => void,
  instanceStats: () => unknown,
): Promise<void> {
  const { connection, registry, closed } = services;
  const hear = (message: Message): void => {
    // The first two are a JSON string with nothing in it to escape.
    const word = (): string => message.content.toString().slice(1, -1);
    if (message.fields.routingKey === REBALANCE_KEY) rebalance(word());
    else if (message.fields.routingKey === STATS_KEY) void tell(services, word(), instanceStats());
    else {
      const layout = parseRecord<Layout>(message);
      if (layout) registry.hear(layout);
    }
  };
  const run = async (opened: () => void): Promise<void> => {
    let everOpen = false;
    const listen = async (channel: ManagedChannel): Promise<void> => {
      if (everOpen) await registry.ensure();
      channel.onDelivery = hear;
      await listenTo(services, channel, [LAYOUT_KEY, REBALANCE_KEY, STATS_KEY]);
      await registry.read();
      everOpen = true;
      opened();
      await new Promise<void>((resolve) => onAbort(channel.ended, resolve));
    };
    for (; !closed.aborted; await sleep(RETRY_PAUSE, closed)) {
      const error = await connection.use(listen).catch(translate);
      if (error && !everOpen) throw error;
    }
  };
  return new Promise((resolve, reject) => void run(resolve).then(resolve, reject));
}
