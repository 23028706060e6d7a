import { AsyncLocalStorage } from "node:async_hooks";
import { checkPattern } from "../event/names.ts";
import { matcherOf } from "../event/patterns.ts";
import type { BusEvent, EventDefinition, Failure, Middleware } from "../index.ts";
import type { MemoryTransaction } from "./memory-store/transaction.ts";

export interface HandledEvent<Data = unknown> extends BusEvent<Data> {
  group: string;
}

export interface DeadLetteredEvent<Data = unknown> extends HandledEvent<Data>, Failure {}

type Choice<Data> = EventDefinition<unknown, Data> | string;

/** Each method gives events in the order that things happened: all, or those of one definition or pattern. */
export interface Records {
  /** What `publish` and `send` have stored, from handlers too. With `tx`, that is once it has committed. */
  published<Data = unknown>(event?: Choice<Data>): BusEvent<Data>[];
  /** One entry for each group whose handler succeeded. */
  handled<Data = unknown>(event?: Choice<Data>): HandledEvent<Data>[];
  deadLettered<Data = unknown>(event?: Choice<Data>): DeadLetteredEvent<Data>[];
}

function filterOver<Entry extends BusEvent>(entries: readonly Entry[]): (event?: Choice<unknown>) => Entry[] {
  return (event = "*") => {
    const pattern = typeof event === "string" ? event : event.type;
    checkPattern(pattern);
    const matches = matcherOf([pattern]);
    return entries.filter(({ type }) => matches(type));
  };
}

/** Copies plain objects and arrays, so that a publisher that changes its object later does not rewrite the record. */
function snapshot<T>(value: T): T {
  if (Array.isArray(value)) return value.map(snapshot) as T;
  if (typeof value !== "object" || value === null || Object.getPrototypeOf(value) !== Object.prototype) return value;
  return Object.fromEntries(Object.entries(value).map(([name, member]) => [name, snapshot(member)])) as T;
}

const currentPublish = new AsyncLocalStorage<{ transaction?: MemoryTransaction }>();

/** Tells the recorder that the publish which is under way has gone into a transaction. */
export function noteTransaction(transaction: MemoryTransaction): void {
  const publish = currentPublish.getStore();
  if (publish) publish.transaction = transaction;
}

/** The middleware goes innermost, where it sees only what is really sent. */
export function recorder(): { records: Records; middleware: Middleware } {
  const published: BusEvent[] = [];
  const handled: HandledEvent[] = [];
  const deadLettered: DeadLetteredEvent[] = [];
  const records = {
    published: filterOver(published),
    handled: filterOver(handled),
    deadLettered: filterOver(deadLettered),
  };
  const middleware: Middleware = {
    async publish(event, next) {
      const entry = snapshot(event);
      const publish: { transaction?: MemoryTransaction } = {};
      await currentPublish.run(publish, next);
      if (publish.transaction) publish.transaction.onCommit(() => published.push(entry));
      else published.push(entry);
    },
    watch: (group) => ({
      onAck: (event) => handled.push({ ...event, group }),
      onDeadLetter: (event, failure) => deadLettered.push({ ...event, ...failure, group }),
    }),
  };
  return { records: records as Records, middleware };
}
