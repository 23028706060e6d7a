import type { GroupStats } from "../../../port/transport.ts";
import { Condition } from "../../../support/async.ts";
import { Reply, tolerate } from "../client/errors.ts";
import { Headcount } from "../membership/headcount.ts";
import { ask, CENSUS_KEY } from "./control.ts";
import type { Access } from "./record-queue.ts";
import type { GroupRecord, Registry } from "./registry.ts";

const CENSUS_TIME = 2000;
const READER_TIME = 4000;
/** A reading may end before it answers, and then the broker or the next reader knows. */
const READER_INTERVAL = 250;

/** One bus's answer: for each group that it consumes, the events that it holds, and its report. */
export type Holdings = [group: string, held: number, report: string | null][];

/** Counts for `stats()`. AMQP leaves unacked deliveries out of a queue's length, so the instances are asked for those. */
export class StatsReader {
  readonly #access: Access;
  readonly #registry: Registry;

  constructor(access: Access, registry: Registry) {
    this.#access = access;
    this.#registry = registry;
  }

  async stats(): Promise<GroupStats[]> {
    const groups = (await this.#registry.read()).groups.filter((group) => !group.deleted);
    const counted = await Promise.all(groups.map((group) => this.#count(group)));
    const holdings = await this.#census(counted);
    return Promise.all(
      counted.map(async (stats, index) => {
        const answers = holdings.filter(([name]) => name === stats.name);
        const held = answers.reduce((sum, [, count]) => sum + count, 0);
        // An instance may have given its events back between the count and its answer.
        const backlog = stats.backlog + held || (await this.#ready(groups[index] as GroupRecord));
        return { ...stats, backlog, reports: answers.flatMap(([, , report]) => report ?? []) };
      }),
    );
  }

  async #count(group: GroupRecord): Promise<GroupStats> {
    const [backlog, dead, instances] = await Promise.all([
      this.#ready(group),
      this.#dead(this.#registry.topologyOf(group).dead),
      new Headcount(this.#access, group.name).total(),
    ]);
    return { name: group.name, backlog, dead, instances, bindings: [...group.bindings], reports: [] };
  }

  /** Whoever is reading the dead letters holds them, and is asked for their number. */
  async #dead(queue: string): Promise<number> {
    const { line } = this.#access;
    const answered = new Condition();
    let answer: number | undefined;
    const hear = (count: number): boolean => {
      answer = count;
      answered.notify();
      return true;
    };
    for (const deadline = performance.now() + READER_TIME; answer === undefined; ) {
      const found = await line.use(({ channel }) => channel.checkQueue(queue)).catch(tolerate(Reply.notFound));
      const left = deadline - performance.now();
      if (!found?.consumerCount || left <= 0) return found?.messageCount ?? 0;
      void ask(this.#access, queue, left, hear);
      if (answer === undefined) await answered.waitAtMost(READER_INTERVAL);
    }
    return answer;
  }

  #ready(group: GroupRecord): Promise<number> {
    const { queues, rescued } = this.#registry.topologyOf(group);
    return this.#length([...queues, rescued, group.external].filter((queue) => queue !== undefined));
  }

  /** A queue that is gone counts as empty. */
  async #length(queues: readonly string[]): Promise<number> {
    const left = [...queues];
    let total = 0;
    while (left.length > 0) {
      const counting = this.#access.line.use(async ({ channel }) => {
        for (let queue = left.pop(); queue; queue = left.pop()) total += (await channel.checkQueue(queue)).messageCount;
      });
      await counting.catch(tolerate(Reply.notFound));
    }
    return total;
  }

  /** Makes do with the answers that come in time: none does during an alarm. */
  async #census(groups: readonly GroupStats[]): Promise<Holdings> {
    const holdings: Holdings = [];
    const isComplete = (): boolean =>
      groups.every(({ name, instances }) => holdings.filter(([group]) => group === name).length >= instances);
    if (isComplete()) return holdings;
    await ask<Holdings>(this.#access, CENSUS_KEY, CENSUS_TIME, (answer) => {
      holdings.push(...answer);
      return isComplete();
    });
    return holdings;
  }
}
