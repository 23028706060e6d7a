import { DeliverPolicy, type StoredMsg, type StreamState } from "@nats-io/jetstream";
import { lastNumber } from "../../kit/dead-letters.ts";
import { escapeName } from "../../kit/names.ts";
import type { DeadLetterTable } from "../../port/driver.ts";
import type { Body, FetchLimit, LetterQuery, Snapshot, StoredLetter } from "../../port/transport.ts";
import { ignore } from "../../support/async.ts";
import { endsWithin } from "../../support/time.ts";
import { readHeaders } from "./client/internals.ts";
import { filtersCanMiss } from "./compat.ts";
import { fromStored, type Received, type Stamp } from "./consume/entry.ts";
import { readInOrder } from "./consume/ephemeral.ts";
import { type FirstPart, isSplit, type MessageParts } from "./publish/parts.ts";
import { headersOf } from "./publish/writer.ts";
import { Header } from "./storage/names.ts";
import type { Reserve } from "./storage/reserve.ts";
import type { Streams } from "./storage/streams.ts";

/** A first page is read sooner without the making of a consumer. */
const LOOKUPS_BEFORE_BULK = 128;
const BULK: FetchLimit = { events: 1024, bytes: 4 * 1024 * 1024 };
const SILENCE_LIMIT = 500;
/** Where a filter can miss, it is quicker to check a few letters against their count than to read many of others. */
const FEW = 256;
const MANY = 1024;

interface Sequenced {
  readonly sequence: number;
  readonly message: Received;
}

interface Letter extends StoredLetter {
  readonly head: FirstPart;
}

/** A group's dead letters are the messages on its subject, and a letter's id is its sequence. */
export class NatsDeadLetters implements DeadLetterTable {
  readonly #streams: Streams;
  readonly #subject: string;
  readonly #parts: MessageParts;
  readonly #reserve: Reserve;

  constructor(streams: Streams, parts: MessageParts, reserve: Reserve, group: string) {
    this.#streams = streams;
    this.#subject = streams.names.subject("dead", escapeName(group));
    this.#parts = parts;
    this.#reserve = reserve;
  }

  add(body: Body, note: string): Promise<void> {
    return this.#reserve.protect(async () => {
      const message = this.#parts.fit({ body, note })
        ? { body, headers: headersOf({ [Header.note]: note }) }
        : await this.#parts.split({ body, note });
      await this.#streams.writer.writeOne({ subject: this.#subject, ...message });
    });
  }

  /** Passes over a split letter that another call has taken meanwhile. */
  async *scan({ ids, after, asOf }: LetterQuery): AsyncGenerator<Letter> {
    const start = after === undefined ? 0 : (sequenceOf(after) ?? Infinity);
    const last = asOf === undefined ? Infinity : Number(lastNumber(asOf));
    const messages = ids ? this.#pick(ids.flatMap((id) => sequenceOf(id) ?? [])) : this.#scan(start);
    for await (const { sequence, message: head } of messages) {
      if (sequence > last) return;
      const whole = isSplit(head)
        ? await this.#parts.join(head)
        : { body: head.data, note: readHeaders(head)?.get(Header.note) ?? "" };
      if (whole) yield { id: String(sequence), ...whole, head };
    }
  }

  async remove(letters: readonly Letter[]): Promise<number> {
    const remove = async ({ id, head }: Letter): Promise<boolean> => {
      const removed = await this.#streams.delete("dead", Number(id));
      await this.#parts.removeRest(head);
      return removed;
    };
    return (await Promise.all(letters.map(remove))).filter(Boolean).length;
  }

  async snapshot(): Promise<Snapshot> {
    const { subjects, last_seq } = await this.#state();
    return { count: subjects?.[this.#subject] ?? 0, asOf: String(last_seq) };
  }

  /** With a wildcard: server 2.9 counts none on a literal subject once the storage block of its first message is gone. */
  async #state(): Promise<StreamState> {
    return (await this.#streams.info("dead", this.#streams.names.subject("dead", "*"))).state;
  }

  /** The group's letters after a sequence, as far as those that are there now. */
  async *#scan(after: number): AsyncGenerator<Sequenced> {
    const { subjects, messages, last_seq: last } = await this.#state();
    const count = subjects?.[this.#subject] ?? 0;
    if (count === 0) return;
    if (!filtersCanMiss(this.#streams.session)) return yield* this.#walk(this.#subject, after, last);
    if (count <= FEW && messages > MANY) {
      const found: number[] = [];
      for await (const { sequence } of this.#walk(this.#subject, 0, last)) found.push(sequence);
      if (found.length === count) return yield* this.#pick(found.filter((sequence) => sequence > after));
    }
    for await (const next of this.#walk(">", after, last)) if (next.message.subject === this.#subject) yield next;
  }

  /** Only a lookup can tell that there are no more. */
  async *#walk(filter: string, after: number, last: number): AsyncGenerator<Sequenced> {
    for (let sequence = after, lookups = 1; sequence < last; lookups++) {
      const stored = await this.#streams.get("dead", { seq: sequence + 1, next_by_subj: filter });
      if (!stored || stored.seq > last) return;
      yield sequenced(stored);
      sequence = stored.seq;
      if (lookups % LOOKUPS_BEFORE_BULK !== 0) continue;
      for await (const next of this.#readInBulk(filter, sequence)) {
        if (next.sequence > last) return;
        yield next;
        sequence = next.sequence;
      }
    }
  }

  /** Far quicker than asking for each. It leaves none out, but stops at any trouble, so its end says nothing. */
  async *#readInBulk(filter: string, after: number): AsyncGenerator<Sequenced> {
    const { session, names } = this.#streams;
    const start = { deliver_policy: DeliverPolicy.StartSequence, opt_start_seq: after + 1 };
    const config = filter === ">" ? start : { ...start, filter_subject: filter };
    const stop = new AbortController();
    const itemOf = (message: Received, { sequence }: Stamp): Sequenced => ({ sequence, message });
    const reader = await readInOrder({ session, stream: names.stream("dead") }, config, stop.signal, itemOf).catch(
      ignore,
    );
    if (!reader) return;
    try {
      for (let left = reader.pending; left > 0; ) {
        const reading = reader.read(BULK).catch(() => []);
        const items = (await endsWithin(SILENCE_LIMIT, reading)) ? await reading : [];
        if (items.length === 0) return;
        left -= items.length;
        yield* items;
      }
    } finally {
      stop.abort();
      await reader.close();
    }
  }

  async *#pick(sequences: readonly number[]): AsyncGenerator<Sequenced> {
    for (const seq of sequences.toSorted((a, b) => a - b)) {
      const stored = await this.#streams.get("dead", { seq });
      if (stored?.subject === this.#subject) yield sequenced(stored);
    }
  }
}

function sequenced(stored: StoredMsg): Sequenced {
  return { sequence: stored.seq, message: fromStored(stored)[0] };
}

function sequenceOf(id: string): number | undefined {
  return /^[1-9]\d{0,14}$/.test(id) ? Number(id) : undefined;
}
