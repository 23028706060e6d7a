import type { Bus, LetterChoice, LetterFilter } from "../index.ts";
import { invalidOption } from "../support/options.ts";
import { presentLetter } from "./present.ts";
import type { Counted, LetterPage, LetterView, Matches, Snapshot } from "./protocol.ts";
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

/** An action takes only what the page has shown or counted. */
function choiceOf(query: URLSearchParams): LetterChoice {
  return query.has("id") ? query.getAll("id") : { ...filterOf(query), asOf: required(query, "asOf") };
}

/** What the page asks of the bus. */
export class Api {
  readonly #bus: Bus;
  readonly #reads = new SharedReads();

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

  count(query: URLSearchParams): Promise<Matches> {
    return this.#bus.deadLetters(required(query, "group")).snapshot(filterOf(query));
  }

  async letter(query: URLSearchParams): Promise<LetterView | undefined> {
    const letter = await this.#bus.deadLetters(required(query, "group")).get(required(query, "id"));
    return letter && presentLetter(letter, OPENED_DATA_ROOM);
  }

  async take(action: "replay" | "drop", query: URLSearchParams): Promise<Counted> {
    const letters = this.#bus.deadLetters(required(query, "group"));
    return { count: await letters[action](choiceOf(query)).finally(() => this.#reads.forget()) };
  }
}
