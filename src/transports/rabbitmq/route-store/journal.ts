import type { Message } from "amqplib";
import { type StoreCounts, someCounts } from "../../../port/route-store.ts";
import { parseOrUndefined } from "../../../support/fields.ts";
import { aCount, aString, objectWith } from "../../../support/shapes.ts";
import { withLock } from "../client/lock.ts";
import { type Handle, QueueScanner } from "../dead-letters/queue-scanner.ts";
import type { Services } from "../services.ts";
import { type GroupRecord, isEarlier } from "../state/layout.ts";
import { readerLock } from "../storage/names.ts";

export const ENTRY = "lanebus-entry";

/** The header of one part of an append. */
export interface EntryHeader {
  /** A release that knows nothing of this queue leaves it behind when it deletes the group. */
  readonly incarnation: string;
  readonly route: string;
  /** Rises with each append to the route. A repeat of an append has the same one. */
  readonly number: number;
  /** The route's appends below this number are replaced. */
  readonly from: number;
  readonly attempt: string;
  readonly part: number;
  readonly parts: number;
  readonly counts: StoreCounts;
}

const aHeader = objectWith<EntryHeader>({
  incarnation: aString,
  route: aString,
  number: aCount,
  from: aCount,
  attempt: aString,
  part: aCount,
  parts: aCount,
  counts: someCounts,
});

export interface RouteJournal extends Pick<EntryHeader, "number" | "from" | "counts"> {
  readonly text: string;
}

export type Journals = ReadonlyMap<string, RouteJournal>;

interface Part {
  readonly header: EntryHeader;
  readonly text: string;
  readonly handle: Handle;
}

/** The appends of a route that are whole, in order and each once, as their parts. */
function appendsOf(parts: readonly Part[]): Part[][] {
  const attempts = new Map<string, Map<number, Part>>();
  for (const part of parts) {
    const { attempt } = part.header;
    attempts.set(attempt, (attempts.get(attempt) ?? new Map<number, Part>()).set(part.header.part, part));
  }
  const appends = new Map<number, Part[]>();
  for (const found of attempts.values()) {
    const sorted = [...found.values()].sort((a, b) => a.header.part - b.header.part);
    const { number, parts: count } = (sorted[0] as Part).header;
    if (sorted.length === count) appends.set(number, sorted);
  }
  return [...appends].sort(([a], [b]) => a - b).map(([, each]) => each);
}

/**
 * The journals of a group's routes, in one queue. It does not keep its order through readings, so each append has a
 * number. A reading takes all of it, and removes what has been replaced.
 */
export class GroupJournal {
  readonly queue: string;
  readonly #services: Services;
  readonly #group: () => GroupRecord;
  #reading: Promise<unknown> = Promise.resolve();
  #next: Promise<Journals> | undefined;

  constructor(services: Services, group: () => GroupRecord) {
    this.#services = services;
    this.#group = group;
    this.queue = services.names.ofGroup(group().name, "journal");
  }

  get incarnation(): string {
    return this.#group().incarnation;
  }

  /** Sees every append that was confirmed before the call. Calls that come together share a reading. */
  read(): Promise<Journals> {
    this.#next ??= this.#reading.then(() => {
      const { connection } = this.#services;
      const reading = withLock(connection, readerLock(this.queue), () => {
        this.#next = undefined;
        return QueueScanner.use(connection, this.queue, (scanner) => this.#scan(scanner));
      });
      const next = this.#next;
      this.#reading = reading.catch(() => {
        if (this.#next === next) this.#next = undefined;
      });
      return reading;
    });
    return this.#next;
  }

  /** As `read`, for what is only shown or can be asked again. It spares an empty queue, or a missing one, the lock. */
  async peek(): Promise<Journals> {
    const found = await this.#services.connection.findQueue(this.queue);
    return found && found.messageCount + found.consumerCount > 0 ? this.read() : new Map();
  }

  async #scan(scanner: QueueScanner): Promise<Journals> {
    const routes = new Map<string, Part[]>();
    const stale: Handle[] = [];
    await scanner.visitAll(({ content, properties }: Message, handle) => {
      const header = parseOrUndefined(String(properties.headers?.[ENTRY]));
      if (!aHeader(header) || isEarlier(header.incarnation, this.incarnation)) stale.push(handle);
      else if (routes.has(header.route)) routes.get(header.route)?.push({ header, handle, text: content.toString() });
      else routes.set(header.route, [{ header, handle, text: content.toString() }]);
    });
    const journals = new Map<string, RouteJournal>();
    for (const [route, parts] of routes) {
      const appends = appendsOf(parts);
      const { number = 0, from = 0, counts } = appends.at(-1)?.[0]?.header ?? {};
      if (!counts) continue;
      const current = appends.flat().filter(({ header }) => header.number >= from);
      const replaced = parts.filter(({ header }) => header.number < from);
      journals.set(route, { number, from, counts, text: current.map(({ text }) => text).join("") });
      // An empty journal needs no entry, once those that it replaces are known to be gone.
      const isSpent = replaced.length === 0 && current.length === parts.length && current.every(({ text }) => !text);
      for (const { handle } of isSpent ? parts : replaced) stale.push(handle);
    }
    for (const handle of stale) scanner.remove(handle);
    return journals;
  }
}
