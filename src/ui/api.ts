import type { Bus, LetterChoice, LetterFilter, ParkedCounts } from "../index.ts";
import { invalidOption } from "../support/options.ts";
import { presentLetter, presentSaga } from "./present.ts";
import type { Counted, KeyView, LetterPage, Matches, ScheduleList, Snapshot, State } from "./protocol.ts";
import { json, refuse, respond } from "./responses.ts";
import { answerWithin, SharedReads } from "./shared-reads.ts";
import { SharedTail } from "./shared-tail.ts";

const STATS_TIME = 5000;
const PAGE_SIZE = 50;
const LISTED_DATA_LENGTH = 200;
const OPENED_DATA_LENGTH = 1_000_000;

function required(query: URLSearchParams, name: string): string {
  const value = query.get(name);
  if (!value) throw invalidOption(`The request has no "${name}".`);
  return value;
}

function filterOf(query: URLSearchParams): LetterFilter {
  const [type, key, error] = ["type", "key", "error"].map((name) => query.get(name) ?? undefined);
  const parked = query.get("parked") ?? undefined;
  if (parked !== undefined && parked !== "true") throw invalidOption(`"parked" must be "true", or be left out.`);
  return { type, key, error, parked: parked ? true : undefined };
}

/** An action takes only what the page has shown or counted. */
function choiceOf(query: URLSearchParams): LetterChoice {
  return query.has("id") ? query.getAll("id") : { ...filterOf(query), asOf: required(query, "asOf") };
}

interface Call {
  readonly request: Request;
  readonly query: URLSearchParams;
  readonly readOnly: boolean;
}

type Endpoints = Record<string, [method: "GET" | "POST", answer: (call: Call) => Promise<Response>]>;

/** What the page can ask of the bus, by name. */
export function endpointsOf(bus: Bus, title: string | undefined): Endpoints {
  const reads = new SharedReads();
  const sharedTail = new SharedTail(bus);
  const lettersOf = (query: URLSearchParams) => bus.deadLetters(required(query, "group"));

  async function state({ readOnly }: Call): Promise<Response> {
    const read = async (): Promise<Snapshot> => {
      // The page is needed most when the service's database is down.
      const { groups } = await bus.stats({ outbox: false });
      return { groups, hasStore: bus.describe().hasStore, at: Date.now() };
    };
    const snapshot = await answerWithin(STATS_TIME, reads.read("stats", read));
    return json({ ...snapshot, title, readOnly } satisfies State);
  }

  async function letters({ query }: Call): Promise<Response> {
    const options = { ...filterOf(query), after: query.get("after") ?? undefined, limit: PAGE_SIZE + 1 };
    const read = async (): Promise<LetterPage> => {
      const found = await lettersOf(query).list(options);
      const page = found.slice(0, PAGE_SIZE).map((each) => presentLetter(each, LISTED_DATA_LENGTH));
      return { letters: page, more: found.length > PAGE_SIZE };
    };
    return json(await reads.read(JSON.stringify([query.get("group"), options]), read));
  }

  async function letter({ query }: Call): Promise<Response> {
    const found = await lettersOf(query).get(required(query, "id"));
    if (!found) return refuse(404, "This dead letter is gone. It was replayed or dropped.");
    return json(presentLetter(found, OPENED_DATA_LENGTH));
  }

  async function saga({ query }: Call): Promise<Response> {
    const found = await bus.inspect(required(query, "saga"), required(query, "key"));
    return json(found ? presentSaga(found, OPENED_DATA_LENGTH) : null);
  }

  async function key({ query }: Call): Promise<Response> {
    const name = required(query, "key");
    const read = async (): Promise<KeyView[]> =>
      (await bus.findKey(name)).map(({ letters, saga, ...rest }) => ({
        ...rest,
        letters: letters.map((each) => presentLetter(each, LISTED_DATA_LENGTH)),
        saga: saga && presentSaga(saga, OPENED_DATA_LENGTH),
      }));
    return json(await reads.read(`key ${name}`, read));
  }

  async function schedules(): Promise<Response> {
    return json({ schedules: await reads.read("schedules", () => bus.schedules()) } satisfies ScheduleList);
  }

  async function tail({ query, request }: Call): Promise<Response> {
    const lines = await sharedTail.watch(query.get("pattern") ?? "*", request.signal);
    return respond(200, lines, { "content-type": "application/x-ndjson", "x-accel-buffering": "no" });
  }

  async function take(action: "replay" | "drop", { query }: Call): Promise<Response> {
    let parked: ParkedCounts = { keys: 0, events: 0 };
    const onProgress = (_: number, freed: ParkedCounts): void => {
      parked = freed;
    };
    const taking = lettersOf(query)[action](choiceOf(query), { onProgress });
    const count = await taking.finally(() => reads.forget());
    return json({ count, parked } satisfies Counted);
  }

  return {
    state: ["GET", state],
    letters: ["GET", letters],
    letter: ["GET", letter],
    count: ["GET", async ({ query }) => json((await lettersOf(query).snapshot(filterOf(query))) satisfies Matches)],
    key: ["GET", key],
    saga: ["GET", saga],
    schedules: ["GET", schedules],
    tail: ["GET", tail],
    replay: ["POST", (call) => take("replay", call)],
    drop: ["POST", (call) => take("drop", call)],
  };
}
