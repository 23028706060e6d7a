import { LanebusError } from "../../../errors.ts";
import type { Faults } from "../../../kit/faults.ts";
import { every } from "../../../support/time.ts";
import type { ChannelClaim } from "../consume/claim.ts";
import type { Services } from "../services.ts";
import { ask, STATS_KEY } from "../state/control.ts";
import type { InstanceStats } from "../state/stats.ts";

const CHECK_INTERVAL = 2000;
const ANSWER_TIME = 2000;
/** By the end of the answers, the broker has dropped an instance that was frozen when the claim began. */
const PATIENCE = 8000;
/** A cluster takes up to 75 s to give up on a silent node, and then a minute over its consumers. */
const WATCH_TIME = 180_000;

interface Watch {
  readonly services: Services;
  readonly group: string;
  readonly claims: ReadonlySet<ChannelClaim>;
  readonly faults: Faults;
}

/**
 * A partition's queue serves one consumer, and keeps the next waiting without a word. In a handover that is right. This
 * makes it a fault when events wait behind a consumer that is no instance of the group, such as one on a lost node.
 */
export async function watchForStrayConsumers(watch: Watch, stop: AbortSignal): Promise<void> {
  const { services, group, claims, faults } = watch;
  let blocked: ChannelClaim[] = [];
  await every(CHECK_INTERVAL, stop, async () => {
    const isDue = (claim: ChannelClaim): boolean =>
      blocked.includes(claim) || (claim.age > PATIENCE && claim.age < WATCH_TIME);
    const waiting = await withEvents(watch, [...claims].filter(isWaiting).filter(isDue));
    const isServed = waiting.length > 0 ? await askInstances(watch) : () => true;
    blocked = waiting.filter((claim) => isWaiting(claim) && !isServed(claim.partition as number));
    if (blocked[0]) faults.set(watch, strayConsumer(services.names.ofGroup(group, blocked[0].partition)));
    else faults.clear(watch);
  });
  faults.clear(watch);
}

function isWaiting({ partition, isServed, draining }: ChannelClaim): boolean {
  return partition !== undefined && !isServed && !draining.aborted;
}

async function withEvents({ services, group }: Watch, claims: readonly ChannelClaim[]): Promise<ChannelClaim[]> {
  const found: ChannelClaim[] = [];
  if (claims.length === 0) return found;
  await services.connection.useInTurn(async (channel) => {
    for (const claim of claims)
      if ((await channel.check(services.names.ofGroup(group, claim.partition))).messageCount > 0) found.push(claim);
  });
  return found;
}

/** Tells whether some instance may be getting a partition's events. */
async function askInstances({ services, group }: Watch): Promise<(partition: number) => boolean> {
  const answers: InstanceStats = [];
  // For the whole time, since an instance that is leaving is not counted.
  await ask<InstanceStats>(services, STATS_KEY, ANSWER_TIME, (answer) => {
    answers.push(...answer.filter(([name]) => name === group));
    return false;
  });
  // During an alarm there is no answer, not even our own.
  return (partition) =>
    answers.length === 0 || answers.some(([, held, , served]) => served?.includes(partition) ?? held > 0);
}

function strayConsumer(queue: string): LanebusError {
  return new LanebusError(
    "UNAVAILABLE",
    `Events wait in "${queue}" behind a consumer that is no running instance of the group. If a node was lost, the broker drops that consumer by itself; on RabbitMQ 4.3 a consumer-disconnected-timeout policy makes that sooner. Otherwise stop the software that consumes the queue.`,
  );
}
