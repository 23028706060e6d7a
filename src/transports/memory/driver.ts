import { MemoryPageStore } from "../../kit/state/memory-page-store.ts";
import { MemoryStateStore } from "../../kit/state/memory-state-store.ts";
import {
  type CompetingQueues,
  type Counting,
  type Counts,
  type Delays,
  type LogDriver,
  type PageStore,
  type Positions,
  type Queue,
  routeOf,
  type StateStore,
  type TrimPolicy,
} from "../../port/driver.ts";
import type { Assignment, Batching, Body, Outgoing } from "../../port/transport.ts";
import { Condition, ignore, onAbort } from "../../support/async.ts";
import { type Clock, steadyClock } from "../../support/clock.ts";
import { DueQueue } from "../../support/due-queue.ts";
import { MemoryRouteLog } from "./consume/partition.ts";
import { MemoryQueue } from "./consume/queue.ts";
import { MemoryDeadLetters } from "./dead-letters.ts";

/** Roughly what an entry costs beyond its body. */
const ENTRY_OVERHEAD = 128;

/** One namespace, shared by all its connections. */
export class MemoryLog implements LogDriver, CompetingQueues, Delays, Counting {
  readonly stateStore: StateStore;
  readonly pageStore: PageStore = new MemoryPageStore();
  readonly maxEventSize: number = Infinity;
  readonly batching: Batching = { size: 1024, parallel: 1, atomic: true };
  readonly deleteNamespace: () => Promise<void>;
  readonly #logs: MemoryRouteLog[] = [];
  readonly #queues = new Map<string, MemoryQueue>();
  readonly #deadLetters = new Map<string, MemoryDeadLetters>();
  readonly #delayed = new DueQueue<Outgoing & { readonly due: number }>();
  readonly #appended = new Condition();
  readonly #delayedSooner = new Condition();
  readonly #clock: Clock;

  /** `forget` drops the broker's reference to this log. */
  constructor(clock: Clock = steadyClock(), forget: () => unknown = ignore) {
    this.deleteNamespace = async () => void forget();
    this.#clock = clock;
    this.stateStore = new MemoryStateStore(clock);
  }

  problem(): undefined {}

  revive(type: string, body: Body): unknown {
    return { type, body };
  }

  async close(): Promise<void> {}

  async append(batch: readonly Outgoing[]): Promise<undefined[]> {
    const time = this.#releaseDue();
    for (const event of batch) {
      if (event.delay === undefined) this.route(routeOf(event.partition)).push(event, event.due ?? time);
      else this.#delay(event, this.#clock.elapsed() + event.delay);
    }
    this.#appended.notify();
    return new Array<undefined>(batch.length);
  }

  async heads(routes: number): Promise<Positions> {
    return this.#firstLogs(routes).map((log) => log.last);
  }

  route(route: number): MemoryRouteLog {
    this.#logs[route] ??= new MemoryRouteLog(route);
    return this.#logs[route];
  }

  queue(group: string, routes: number): Queue {
    const key = `${routes} ${group}`;
    const queue = this.#queues.get(key) ?? new MemoryQueue(this.#firstLogs(routes), this.#appended);
    this.#queues.set(key, queue);
    return queue;
  }

  deadLetters(group: string): MemoryDeadLetters {
    const store = this.#deadLetters.get(group) ?? new MemoryDeadLetters();
    this.#deadLetters.set(group, store);
    return store;
  }

  async countDelayed(group: string): Promise<number> {
    return this.#delayed.items().filter(({ to }) => to === group).length;
  }

  async dropDelayed(group: string): Promise<void> {
    this.#delayed.remove(({ to }) => to === group);
  }

  async counts(): Promise<Counts> {
    return {
      entries: async (route, position, matches) => {
        let count = 0;
        for (const { type, to } of this.route(route).entriesAfter(position)) if (matches(type, to)) count++;
        return count;
      },
      first: async (route, position, matches) => {
        for (const entry of this.route(route).entriesAfter(position)) if (matches(entry.type, entry.to)) return entry;
        return undefined;
      },
      positionAt: async (route, time) => {
        for (const entry of this.route(route).entriesAfter(0)) if (entry.time >= time) return entry.position - 1;
        return this.route(route).last;
      },
      dead: async (group) => this.deadLetters(group).size,
    };
  }

  async trim({ floors, olderThan, memoryBudget }: TrimPolicy): Promise<void> {
    for (const [route, floor] of floors.entries()) {
      const log = this.route(route);
      let excess = -memoryBudget / floors.length;
      for (const { position, body } of memoryBudget === Infinity ? [] : log.entriesAfter(0)) {
        if (position > floor) break;
        excess += body.length + ENTRY_OVERHEAD;
      }
      log.trimWhile(({ position, time, body }) => {
        const overBudget = excess > 0;
        excess -= body.length + ENTRY_OVERHEAD;
        return position <= floor && (time <= olderThan || overBudget);
      });
    }
  }

  async forwardDelayed({ draining }: Assignment): Promise<void> {
    onAbort(draining, this.#delayedSooner.notify);
    while (!draining.aborted) {
      this.#releaseDue();
      const wait = this.#delayed.nextDue - this.#clock.elapsed();
      await this.#delayedSooner.waitAtMost(wait, (ms, notify) => this.#clock.after(ms, notify));
    }
  }

  #delay(event: Outgoing, due: number): void {
    if (due < this.#delayed.nextDue) this.#delayedSooner.notify();
    const { type, body, partition, to, note, token } = event;
    this.#delayed.add(due, { type, body, partition, to, note, token, delay: undefined, due });
  }

  /** Gives the broker's time. */
  #releaseDue(): number {
    const time = this.stateStore.now();
    if (this.#delayed.nextDue === Infinity) return time;
    const now = this.#clock.elapsed();
    for (const event of this.#delayed.takeDue(now)) {
      this.route(routeOf(event.partition)).push(event, time - (now - event.due));
      this.#appended.notify();
    }
    return time;
  }

  #firstLogs(routes: number): MemoryRouteLog[] {
    return Array.from({ length: routes }, (_, route) => this.route(route));
  }
}
