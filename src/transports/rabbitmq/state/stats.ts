import { withStores } from "../../../port/route-store.ts";
import type { GroupStats } from "../../../port/transport.ts";
import { Condition } from "../../../support/async.ts";
import { InstanceCounter } from "../membership/instance-counter.ts";
import { GroupJournal } from "../route-store/journal.ts";
import type { Services } from "../services.ts";
import { ask, STATS_KEY } from "./control.ts";
import type { GroupRecord } from "./layout.ts";

const ANSWER_TIME = 2000;
const READER_TIME = 4000;
/** A reading may end before it answers, and then the broker or the next reader knows. */
const READER_INTERVAL = 250;

/**
 * One bus's answer: for each group that it consumes, the events that it holds, its report, and the partitions whose
 * queues deliver to it. 0.1.0 leaves out the last.
 */
export type InstanceStats = [group: string, held: number, report: string | null, served?: number[]][];

/** AMQP leaves unacked deliveries out of a queue's length, so the instances are asked for those. */
export async function readStats(services: Services): Promise<GroupStats[]> {
  const groups = (await services.registry.read()).groups.filter((group) => !group.deleted);
  const counted = await Promise.all(groups.map((group) => countGroup(services, group)));
  const instanceStats = await askInstances(services, counted);
  return Promise.all(
    counted.map(async (stats, index) => {
      const answers = instanceStats.filter(([name]) => name === stats.name);
      const held = answers.reduce((sum, [, count]) => sum + count, 0);
      // An instance may have given its events back between the count and its answer.
      const backlog = stats.backlog + held || (await countReady(services, groups[index] as GroupRecord));
      return { ...stats, backlog, reports: answers.flatMap(([, , report]) => report ?? []) };
    }),
  );
}

async function countGroup(services: Services, group: GroupRecord): Promise<GroupStats> {
  const [backlog, dead, instances, journals] = await Promise.all([
    countReady(services, group),
    countDead(services, services.registry.topologyOf(group).dead),
    new InstanceCounter(services, group.name).total(),
    group.mode === "ordered" ? new GroupJournal(services, () => group).peek() : undefined,
  ]);
  const stores = [...(journals?.values() ?? [])].map(({ counts }) => counts);
  return {
    name: group.name,
    ...withStores(backlog, stores),
    dead,
    instances,
    bindings: [...group.bindings],
    reports: [],
  };
}

/** Whoever is reading the dead letters holds them, and is asked for their number. */
async function countDead(services: Services, queue: string): Promise<number> {
  const answered = new Condition();
  let answer: number | undefined;
  const hear = (count: number): boolean => {
    answer = count;
    answered.notify();
    return true;
  };
  for (const deadline = performance.now() + READER_TIME; answer === undefined; ) {
    const found = await services.connection.findQueue(queue);
    const left = deadline - performance.now();
    if (!found?.consumerCount || left <= 0) return found?.messageCount ?? 0;
    void ask(services, queue, left, hear);
    if (answer === undefined) await answered.waitAtMost(READER_INTERVAL);
  }
  return answer;
}

/** A queue that is gone counts as empty. */
async function countReady({ connection, registry }: Services, group: GroupRecord): Promise<number> {
  const { queues, rescued } = registry.topologyOf(group);
  const left = [...queues, rescued, group.external].filter((queue) => queue !== undefined);
  let total = 0;
  while (left.length > 0) {
    await connection.tryUse(async (_, channel) => {
      for (let queue = left.pop(); queue; queue = left.pop()) total += (await channel.check(queue)).messageCount;
    });
  }
  return total;
}

/** Makes do with the answers that come in time: none does during an alarm. */
async function askInstances(services: Services, groups: readonly GroupStats[]): Promise<InstanceStats> {
  const instanceStats: InstanceStats = [];
  const isComplete = (): boolean =>
    groups.every(({ name, instances }) => instanceStats.filter(([group]) => group === name).length >= instances);
  if (isComplete()) return instanceStats;
  await ask<InstanceStats>(services, STATS_KEY, ANSWER_TIME, (answer) => {
    instanceStats.push(...answer);
    return isComplete();
  });
  return instanceStats;
}
