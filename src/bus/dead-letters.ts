import { readJournal } from "../consume/park/key-queue.ts";
import {
  type DeadLetter,
  dropOf,
  parkTokenOf,
  type Release,
  readLetter,
  replayOf,
} from "../consume/settle/dead-letter.ts";
import { unknownGroup } from "../errors.ts";
import type { BusEvent } from "../event/envelope.ts";
import type { DeadLetterStore, GroupStats, LetterQuery, Snapshot, StoredLetter } from "../port/transport.ts";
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

/** The keys that some letters have parked, and the events that wait behind those letters. */
export type ParkedCounts = GroupStats["parked"];

export interface LetterSnapshot extends Snapshot {
  /** What a replay or drop of these letters would free. */
  readonly parked: ParkedCounts;
}

export interface TakeOptions {
  /** Called after each page, with the count so far and what those letters had parked. */
  onProgress?(done: number, freed: ParkedCounts): void;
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
  snapshot(filter?: LetterFilter): Promise<LetterSnapshot>;
  /**
   * Sends letters to this group alone, oldest first, with fresh attempts and no ttl. One that parked its key runs before
   * the events behind it. Gives the count.
   */
  replay(choice: LetterChoice, options?: TakeOptions): Promise<number>;
  /** Deletes letters for good, and lets the events behind them run. Gives the count. */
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

/** By the token of each letter that has any. */
type BehindCounts = Map<string | undefined, number>;

function dropIfParked(stored: StoredLetter): Release | undefined {
  const token = parkTokenOf(stored);
  return token === undefined ? undefined : dropOf(readLetter(stored).letter.event.key, token);
}

const NOTHING_PARKED: ParkedCounts = { keys: 0, events: 0 };

function plusParked(counts: ParkedCounts, tokens: readonly string[], behind: BehindCounts | undefined): ParkedCounts {
  const events = tokens.reduce((sum, token) => sum + (behind?.get(token) ?? 0), counts.events);
  return { keys: counts.keys + tokens.length, events };
}

export function deadLettersOf(
  broker: BrokerClient,
  group: string,
  onDrop: (event: BusEvent) => Promise<void> | undefined,
): DeadLetters {
  const withStore = <T>(action: (store: DeadLetterStore) => Promise<T>): Promise<T> =>
    broker.use((connection) => action(connection.deadLetters(group)));

  const readStats = async (): Promise<GroupStats> => {
    const stats = (await broker.use((connection) => connection.stats())).find(({ name }) => name === group);
    if (!stats) throw unknownGroup(group);
    return stats;
  };

  const countBehind = async (): Promise<BehindCounts> => {
    const journals = await broker.use(async (connection) => (await connection.journals?.(group)) ?? []);
    const queues = journals.flatMap((text) => [...readJournal(text).values()].filter(({ size }) => size > 0));
    return new Map(queues.map(({ parkedBy, size }) => [parkedBy, size]));
  };

  const list = async (query: LetterQuery, limit: number): Promise<DeadLetter[]> => {
    const found = (await withStore((store) => store.list(query, limit))).map(readLetter);
    const behind = found.some(({ letter }) => letter.parked) ? await countBehind() : undefined;
    return found.map(({ letter, note }) => ({ ...letter, behind: (letter.parked && behind?.get(note.parks)) || 0 }));
  };

  const take = async (
    choice: LetterChoice,
    options: TakeOptions,
    releaseOf: (letter: StoredLetter) => Release | undefined,
    tidy?: (letter: StoredLetter) => Promise<void> | undefined,
  ): Promise<number> => {
    const query = resolveChoice(choice);
    checkOptions("replay() or drop()", options, TAKE_RULES);
    const { onProgress, signal } = options;
    let done = 0;
    let freed = NOTHING_PARKED;
    let behind: BehindCounts | undefined;
    const usePage = async (page: StoredLetter[]): Promise<void> => {
      const tokens = onProgress ? page.flatMap((stored) => parkTokenOf(stored) ?? []) : [];
      // Before any key is freed, and its queue runs.
      if (tokens.length > 0) behind ??= await countBehind();
      if (tidy) await Promise.all(page.map(tidy));
      await Promise.all(page.flatMap((stored) => releaseOf(stored) ?? []).map(send));
      done += page.length;
      freed = plusParked(freed, tokens, behind);
      onProgress?.(done, freed);
    };
    return withStore((store) => store.take(query, usePage, signal));
  };

  const send = ({ body, ...address }: Release): Promise<void> =>
    broker.batcher.send({ ...address, to: group, delay: undefined }, body);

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
      return (await readStats()).dead;
    },
    async snapshot(filter: LetterFilter = {}): Promise<LetterSnapshot> {
      checkOptions("snapshot()", filter, FILTER_RULES);
      const query = queryOf(filter);
      const tokens: string[] = [];
      const only = (stored: StoredLetter): boolean => {
        if (query.only?.(stored) === false) return false;
        const token = parkTokenOf(stored);
        if (token !== undefined) tokens.push(token);
        return true;
      };
      // With no filter and no parked key, most brokers can count without reading the letters.
      const mustRead = query.only || query.asOf || (await readStats()).parked.keys > 0;
      const snapshot = await withStore((store) => store.snapshot(mustRead ? { ...query, only } : query));
      const behind = tokens.length > 0 ? await countBehind() : undefined;
      return { ...snapshot, parked: plusParked(NOTHING_PARKED, tokens, behind) };
    },
    replay: (choice, options = {}) => take(choice, options, replayOf),
    drop: (choice, options = {}) =>
      take(choice, options, dropIfParked, (stored) => onDrop(readLetter(stored).letter.event)),
  };
}
