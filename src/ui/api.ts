import { type Bus, type DeadLetters, LanebusError, type LetterChoice, type LetterFilter } from "../index.ts";
import type { Awaitable } from "../support/async.ts";
import { invalidOption } from "../support/options.ts";
import { presentLetter } from "./present.ts";
import type { Counted, LetterPage, LetterView, Snapshot } from "./protocol.ts";
import { answerWithin, SharedReads } from "./shared-reads.ts";

const STATS_TIME = 5000;
const PAGE_SIZE = 50;
const LISTED_DATA_ROOM = 200;
const OPENED_DATA_ROOM = 1_000_000;

function required(query: URLSearchParams, name: string): string {
  const value = query.get(name);
  if (!value) throw invalidOption(`The request has no "${name}".`);
  return value;
}

function filterOf(query: URLSearchParams): LetterFilter {
  const [type, key, error] = ["type", "key", "error"].map((name) => query.get(name) ?? undefined);
  return { type, key, error };
}

/** The bus refuses a filter with no condition, so a request that chooses nothing never takes everything. */
function choiceOf(query: URLSearchParams): LetterChoice {
  if (query.has("id")) return query.getAll("id");
  return query.get("all") === "true" ? "all" : filterOf(query);
}

function countOf(letters: DeadLetters, choice: LetterChoice): Awaitable<number> {
  return Array.isArray(choice) ? choice.length : letters.count(choice === "all" ? undefined : (choice as LetterFilter));
}

/** Letters may have arrived while the question was open. */
async function refuseMoreThan(confirmed: string, letters: DeadLetters, choice: LetterChoice): Promise<void> {
  if (!/^\d+$/.test(confirmed)) throw invalidOption(`The request's "confirmed" must be a whole number.`);
  const count = await countOf(letters, choice);
  if (count <= Number(confirmed)) return;
  const message = `There are now ${count} ${choice === "all" ? "dead letters" : "matches"}, not ${confirmed}. Nothing was dropped. Look at the new ones first.`;
  throw new LanebusError("INVALID_STATE", message);
}

/** What the page asks of the bus. */
export class Api {
  readonly #bus: Bus;
  readonly #reads = new SharedReads();
  readonly #changing = new Set<string>();

  constructor(bus: Bus) {
    this.#bus = bus;
  }

  snapshot(): Promise<Snapshot> {
    const read = async (): Promise<Snapshot> => ({ groups: (await this.#bus.stats()).groups, at: Date.now() });
    return answerWithin(STATS_TIME, this.#reads.read("stats", read));
  }

  letters(query: URLSearchParams): Promise<LetterPage> {
    const group = required(query, "group");
    const options = { ...filterOf(query), after: query.get("after") ?? undefined, limit: PAGE_SIZE + 1 };
    // The page passes the count that it knows, so that a listing from before that count changed is not reused.
    return this.#reads.read(JSON.stringify([group, options, query.get("known")]), async () => {
      const found = await this.#bus.deadLetters(group).list(options);
      const letters = found.slice(0, PAGE_SIZE).map((letter) => presentLetter(letter, LISTED_DATA_ROOM));
      return { letters, more: found.length > PAGE_SIZE };
    });
  }

  async count(query: URLSearchParams): Promise<Counted> {
    return { count: await countOf(this.#bus.deadLetters(required(query, "group")), choiceOf(query)) };
  }

  async letter(query: URLSearchParams): Promise<LetterView | undefined> {
    const letter = await this.#bus.deadLetters(required(query, "group")).get(required(query, "id"));
    return letter && presentLetter(letter, OPENED_DATA_ROOM);
  }

  async take(action: "replay" | "drop", query: URLSearchParams): Promise<Counted> {
    const group = required(query, "group");
    // Two replays at once would each send the same letters.
    if (this.#changing.has(group)) {
      throw new LanebusError("INVALID_STATE", `A replay or drop is under way in "${group}". Wait for it to end.`);
    }
    this.#changing.add(group);
    try {
      const letters = this.#bus.deadLetters(group);
      const choice = choiceOf(query);
      const confirmed = query.get("confirmed");
      if (action === "drop" && confirmed !== null) await refuseMoreThan(confirmed, letters, choice);
      return { count: await letters[action](choice) };
    } finally {
      this.#changing.delete(group);
      this.#reads.forget();
    }
  }
}
