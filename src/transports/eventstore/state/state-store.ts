import type { StateStore, StoredRecord } from "../../../port/driver.ts";
import type { HttpClient } from "../client/http.ts";
import { fieldsIn } from "../consume/entry.ts";
import { ownStream } from "../storage/names.ts";
import type { NumberedEntry, Streams } from "../storage/streams.ts";

const EVENT_TYPE = "lanebus.record";
const TRIM_EVERY = 1000;

function storedOf(last: NumberedEntry | undefined): StoredRecord | undefined {
  const { value } = fieldsIn(last?.entry);
  return last && typeof value === "string" ? { value, revision: last.number + 1 } : undefined;
}

/** Each record is the last event of its own stream, and its revision is that event's number plus one. */
export class StreamStateStore implements StateStore {
  readonly leaseTime: number;
  readonly #client: HttpClient;
  readonly #streams: Streams;
  readonly #namespace: string;

  constructor(client: HttpClient, streams: Streams, namespace: string, leaseTime: number) {
    this.leaseTime = leaseTime;
    this.#client = client;
    this.#streams = streams;
    this.#namespace = namespace;
  }

  now(): number {
    return this.#client.now();
  }

  async get(key: string): Promise<StoredRecord | undefined> {
    return storedOf(await this.#streams.last(ownStream(this.#namespace, key)));
  }

  async put(key: string, value: string, current: StoredRecord | undefined): Promise<number | undefined> {
    const stream = ownStream(this.#namespace, key);
    let expected = (current?.revision ?? 0) - 1;
    if (!current) {
      const last = await this.#streams.last(stream);
      if (storedOf(last)) return undefined;
      expected = last?.number ?? -1;
    }
    const number = await this.#streams.appendAfter(stream, expected, { eventType: EVENT_TYPE, data: { value } });
    // Only after the event, since new metadata would bring back the old events of a deleted stream. It is set again
    // now and then, in case the first writer died in between.
    if (number !== undefined && (expected < 0 || number % TRIM_EVERY === 0))
      await this.#streams.trim(stream, { $maxCount: 1 });
    return number === undefined ? undefined : number + 1;
  }

  remove(key: string): Promise<void> {
    return this.#streams.delete(ownStream(this.#namespace, key));
  }
}
