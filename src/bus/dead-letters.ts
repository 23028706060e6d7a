import { type Note, writeNote } from "../consume/note.ts";
import { type DeadLetter, readLetter } from "../consume/settle/dead-letter.ts";
import { unknownGroup } from "../errors.ts";
import { routableType } from "../event/names.ts";
import type { DeadLetterStore, LetterQuery, Snapshot, StoredLetter } from "../port/transport.ts";
import {
  aFunction,
  aSignal,
  checkOptions,
  checkValue,
  either,
  integerFrom,
  invalidOption,
  isRecord,
  type Rule,
  type Rules,
  rule,
  someText,
} from "../support/options.ts";
import type { BrokerClient } from "./broker-client.ts";
import { FILTER_RULES, type LetterFilter, queryOf } from "./letter-filter.ts";

export interface ListOptions {
  /** Default 100; 10,000 at most. */
  limit?: number;
  /** The id of the last letter on the page before. */
  after?: string;
}

/** "all" and a filter choose among the letters that are there at the call, so an event that fails again stays. */
export type LetterChoice = readonly string[] | "all" | LetterFilter;

export interface TakeOptions {
  /** Called after each page, with the count so far. */
  onProgress?(done: number): void;
  /** Stops the wait for another replay or drop, or the work before its next page. The call then gives the count so far. */
  signal?: AbortSignal;
}

export interface DeadLetters {
  /** Oldest first. */
  list(options?: ListOptions & LetterFilter): Promise<DeadLetter[]>;
  get(id: string): Promise<DeadLetter | undefined>;
  /** With a filter, it reads every letter. */
  count(filter?: LetterFilter): Promise<number>;
  /** Counts for a question. With its `asOf` in their filter, `replay` and `drop` take no letter that came later. */
  snapshot(filter?: LetterFilter): Promise<Snapshot>;
  /** Sends letters to this group alone, oldest first, with fresh attempts and no ttl. Gives the count. */
  replay(choice: LetterChoice, options?: TakeOptions): Promise<number>;
  /** Deletes letters for good. Gives the count. */
  drop(choice: LetterChoice, options?: TakeOptions): Promise<number>;
}

export const LIST_RULES: Rules<ListOptions> = { limit: integerFrom(1, 10_000), after: someText };
const TAKE_RULES: Rules<TakeOptions> = { onProgress: aFunction, signal: aSignal };

export const aSelection: Rule = rule(
  `"all" or an array of ids from list()`,
  (value) => value === "all" || (Array.isArray(value) && value.every((id) => typeof id === "string")),
);

function resolveChoice(choice: LetterChoice): LetterQuery {
  checkValue("The choice of dead letters", choice, either(aSelection, rule("a filter", isRecord)));
  if (choice === "all") return {};
  if (Array.isArray(choice)) return { ids: [...new Set(choice)] };
  checkOptions("a filter of dead letters", choice as LetterFilter, FILTER_RULES);
  const query = queryOf(choice as LetterFilter);
  // An unset variable must not choose everything.
  if (query.only || query.asOf) return query;
  throw invalidOption(`The filter of dead letters has no condition. Give one, or pass "all".`);
}

export function deadLettersOf(broker: BrokerClient, group: string): DeadLetters {
  const withStore = <T>(action: (store: DeadLetterStore) => Promise<T>): Promise<T> =>
    broker.use((connection) => action(connection.deadLetters(group)));

  const list = async (query: LetterQuery, limit: number): Promise<DeadLetter[]> =>
    (await withStore((store) => store.list(query, limit))).map((stored) => readLetter(stored).letter);

  const take = async (
    choice: LetterChoice,
    options: TakeOptions,
    use?: (letter: StoredLetter) => Promise<void>,
  ): Promise<number> => {
    const query = resolveChoice(choice);
    checkOptions("replay() or drop()", options, TAKE_RULES);
    const { onProgress, signal } = options;
    let done = 0;
    const usePage = async (page: StoredLetter[]): Promise<void> => {
      if (use) await Promise.all(page.map(use));
      done += page.length;
      onProgress?.(done);
    };
    return withStore((store) => store.take(query, usePage, signal));
  };

  const resend = (stored: StoredLetter): Promise<void> => {
    const { letter, note } = readLetter(stored);
    const { type, key } = letter.event;
    const replayNote: Note = { replayed: true, tried: note.tried, external: note.external };
    const address = { type: routableType(type), key, to: group, delay: undefined, note: writeNote(replayNote) };
    return broker.batcher.send(address, stored.body);
  };

  return {
    async list(options: ListOptions & LetterFilter = {}): Promise<DeadLetter[]> {
      checkOptions("list()", options, { ...LIST_RULES, ...FILTER_RULES });
      return list({ ...queryOf(options), after: options.after }, options.limit ?? 100);
    },
    async get(id: string): Promise<DeadLetter | undefined> {
      checkValue("The id of a dead letter", id, someText);
      return (await list({ ids: [id] }, 1))[0];
    },
    async count(filter: LetterFilter = {}): Promise<number> {
      checkOptions("count()", filter, FILTER_RULES);
      const query = queryOf(filter);
      if (query.only || query.asOf) return (await withStore((store) => store.snapshot(query))).count;
      // A snapshot may have to read every letter.
      const stats = (await broker.use((connection) => connection.stats())).find(({ name }) => name === group);
      if (!stats) throw unknownGroup(group);
      return stats.dead;
    },
    async snapshot(filter: LetterFilter = {}): Promise<Snapshot> {
      checkOptions("snapshot()", filter, FILTER_RULES);
      const query = queryOf(filter);
      return withStore((store) => store.snapshot(query));
    },
    replay: (choice, options = {}) => take(choice, options, resend),
    drop: (choice, options = {}) => take(choice, options),
  };
}
