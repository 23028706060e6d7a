import type {
  Clock,
  Fence,
  InboxOwner,
  NewTimer,
  SagaQuery,
  SagaRecord,
  SagaStep,
  SagaTable,
  StepResult,
  TimerSending,
  Transaction,
} from "../../index.ts";
import { Mutex } from "../../support/async.ts";
import { DueQueue } from "../../support/due-queue.ts";
import type { MemoryInbox } from "./inbox.ts";
import type { MemoryOutbox } from "./outbox.ts";
import { MemoryTransaction, type Transactions } from "./transaction.ts";

interface Timer extends NewTimer {
  readonly key: string;
  readonly dueAt: number;
  /** Undefined once it is cleared or stopped. The queue drops it when its time comes. */
  sendAt: number | undefined;
  sentAt?: number;
}

interface KeyRecord {
  readonly version: string;
  readonly state: string | undefined;
  readonly timers: Map<string, Timer>;
}

interface SagaRecords {
  readonly keys: Map<string, KeyRecord>;
  readonly holders: Map<number, string>;
  readonly queue: DueQueue<Timer>;
}

/** One namespace's. */
export class MemorySagas implements SagaTable {
  readonly #sagas = new Map<string, SagaRecords>();
  /** Held from a step's checks to the end of its transaction, in place of a database's locks on rows. */
  readonly #writing = new Mutex();
  readonly #transactions: Transactions;
  readonly #clock: Clock;
  readonly #outbox: MemoryOutbox;
  readonly #inbox: MemoryInbox;

  constructor(transactions: Transactions, clock: Clock, outbox: MemoryOutbox, inbox: MemoryInbox) {
    this.#transactions = transactions;
    this.#clock = clock;
    this.#outbox = outbox;
    this.#inbox = inbox;
  }

  get names(): string[] {
    return [...this.#sagas.keys()];
  }

  clear(): void {
    this.#sagas.clear();
  }

  async load(owner: InboxOwner, queries: readonly SagaQuery[]): Promise<SagaRecord[]> {
    const saga = this.#sagas.get(owner.group);
    return queries.map(({ key, partition, event }) => {
      const record = saga?.keys.get(key);
      return {
        version: record?.version,
        state: record?.state,
        timers: [...(record?.timers.values() ?? [])].map(({ name, id, dueAt, sendAt }) => ({
          name,
          id,
          dueAt,
          isStopped: sendAt === undefined,
        })),
        isHandled: event !== undefined && this.#inbox.has(owner, event),
        holder: partition === undefined ? undefined : saga?.holders.get(partition),
      };
    });
  }

  takeFence(saga: string, { partition, holder }: Fence): Promise<void> {
    return this.#writing.run(() => void this.#recordsOf(saga).holders.set(partition, holder));
  }

  async commit(owner: InboxOwner, steps: readonly SagaStep[], client?: Transaction): Promise<StepResult[]> {
    const given = client && this.#transactions.of(client);
    if (given?.failure) throw given.failure;
    const results = this.#writing.run(async () => {
      const found: StepResult[] = [];
      for (const step of steps) {
        const transaction = given ?? new MemoryTransaction();
        found.push(await this.#stage(owner, step, transaction));
        if (!given) transaction.commit();
      }
      return found;
    });
    if (given) void this.#writing.run(() => given.ended);
    return results;
  }

  async sendDue({ saga, target, token, resendAfter }: TimerSending): Promise<{ sent: number; nextIn: number }> {
    const queue = this.#sagas.get(saga)?.queue;
    if (!queue) return { sent: 0, nextIn: Infinity };
    const now = this.#clock.now();
    const due = queue.takeDue(now).filter(({ sendAt }) => sendAt !== undefined);
    due.sort((a, b) => a.dueAt - b.dueAt || (a.name < b.name ? -1 : Number(a.name > b.name)));
    const transaction = new MemoryTransaction();
    for (const [index, timer] of due.entries()) {
      const { type, key, body } = timer;
      const row = { type, key, body, to: saga, delay: undefined, token: token + index };
      this.#outbox.add(transaction, { targets: [target], row });
      timer.sentAt ??= now;
      timer.sendAt = now + Math.max(resendAfter, now - timer.sentAt);
      queue.add(timer.sendAt, timer);
    }
    transaction.commit();
    return { sent: due.length, nextIn: queue.nextDue - now };
  }

  async stopSending(saga: string, key: string, timerId: string): Promise<void> {
    for (const timer of this.#sagas.get(saga)?.keys.get(key)?.timers.values() ?? []) {
      if (timer.id === timerId) timer.sendAt = undefined;
    }
  }

  async forget(saga: string): Promise<void> {
    this.#sagas.delete(saga);
  }

  async #stage(owner: InboxOwner, step: SagaStep, transaction: MemoryTransaction): Promise<StepResult> {
    const { key, fence, event, expected, publishes } = step;
    const saga = this.#sagas.get(owner.group);
    if (fence && saga?.holders.get(fence.partition) !== fence.holder) return "stale";
    if (saga?.keys.get(key)?.version !== expected) return "stale";
    if (event && (await this.#inbox.record(owner, transaction, [event])).size === 0) return "duplicate";
    transaction.onCommit(() => this.#apply(this.#recordsOf(owner.group), step));
    for (const entry of publishes) this.#outbox.add(transaction, entry);
    return "committed";
  }

  #apply({ keys, queue }: SagaRecords, { key, version, state, clear, set }: SagaStep): void {
    const timers = keys.get(key)?.timers ?? new Map<string, Timer>();
    for (const name of clear) {
      const timer = timers.get(name);
      if (timer) timer.sendAt = undefined;
      timers.delete(name);
    }
    const now = this.#clock.now();
    for (const added of set) {
      const dueAt = "at" in added.due ? added.due.at : now + Math.ceil(added.due.after);
      const timer = { ...added, key, dueAt, sendAt: dueAt };
      timers.set(timer.name, timer);
      queue.add(dueAt, timer);
    }
    if (version === undefined) keys.delete(key);
    else keys.set(key, { version, state, timers });
  }

  #recordsOf(saga: string): SagaRecords {
    const records = this.#sagas.get(saga) ?? { keys: new Map(), holders: new Map(), queue: new DueQueue() };
    this.#sagas.set(saga, records);
    return records;
  }
}
