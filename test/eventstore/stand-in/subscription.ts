import { randomUUID } from "node:crypto";
import type { Clock } from "./clock.ts";
import { originalOf, type Resolved, type Store, TOMBSTONE } from "./store.ts";

export const DEFAULTS = {
  resolveLinktos: false,
  startFrom: 0,
  messageTimeoutMilliseconds: 10_000,
  extraStatistics: false,
  maxRetryCount: 10,
  liveBufferSize: 500,
  bufferSize: 500,
  readBatchSize: 20,
  preferRoundRobin: true,
  checkPointAfterMilliseconds: 1000,
  minCheckPointCount: 10,
  maxCheckPointCount: 500,
  maxSubscriberCount: 10,
  namedConsumerStrategy: "RoundRobin",
};

export type Config = typeof DEFAULTS;

interface Message {
  resolved: Resolved;
  retries: number;
  expires: number;
}

const numberOf = ({ resolved }: Message) => originalOf(resolved).number;

/** A persistent subscription. Only its settings and its checkpoint outlive a restart. */
export class Subscription {
  readonly stream: string;
  readonly name: string;
  readonly parkedStream: string;
  config: Config;
  readonly #store: Store;
  readonly #clock: Clock;
  readonly #outstanding = new Map<string, Message>();
  #retries: Message[] = [];
  #next = 0;
  #liveFrom = 0;
  #givenOut = 0;
  #checkpoint = -1;
  #checkpointedAt = 0;
  #hasReplayed = false;

  constructor(store: Store, clock: Clock, stream: string, name: string, config: Config) {
    this.stream = stream;
    this.name = name;
    this.parkedStream = `$persistentsubscription-${stream}::${name}-parked`;
    this.config = config;
    this.#store = store;
    this.#clock = clock;
    this.restart();
  }

  restart() {
    const { startFrom } = this.config;
    this.#liveFrom = this.#store.stream(this.stream).last + 1;
    this.#next = this.#checkpoint >= 0 ? this.#checkpoint + 1 : startFrom < 0 ? this.#liveFrom : startFrom;
    this.#outstanding.clear();
    this.#retries = [];
    this.#givenOut = 0;
  }

  /** Undefined where the real server throws, and so never answers. */
  take(count: number): Resolved[] | undefined {
    const messages = this.#retries.splice(0, count);
    const from = this.#firstUnread();
    const unread = this.#store.read(this.stream, from, from + count - messages.length, this.config.resolveLinktos);
    if (unread.length > 0) this.#next = from + unread.length;
    const { tombstone } = this.#store.stream(this.stream);
    if (tombstone && this.#next < TOMBSTONE && messages.length < count) {
      unread.push({ event: tombstone });
      this.#next = TOMBSTONE;
    }
    messages.push(...unread.map((resolved) => ({ resolved, retries: 0, expires: 0 })));
    let collided = false;
    for (const message of messages) {
      // Events in flight are also kept by number, and a replayed one has its number in the parked stream.
      const collides = this.#hasReplayed && [...this.#outstanding.values()].map(numberOf).includes(numberOf(message));
      message.expires = collides ? Infinity : this.#clock.now() + this.config.messageTimeoutMilliseconds;
      collided ||= collides;
      this.#outstanding.set(originalOf(message.resolved).id, message);
    }
    this.#givenOut += messages.length;
    const taken = messages.map(({ resolved, retries }) => ({ ...resolved, retries }));
    return collided || (taken[0]?.event && !taken.at(-1)?.event) ? undefined : taken;
  }

  /** An id that is not in flight is ignored. */
  settle(ids: string[], action: string) {
    for (const id of ids) {
      const message = this.#outstanding.get(id);
      this.#outstanding.delete(id);
      if (!message || ["ack", "skip", "stop"].includes(action)) continue;
      if (action === "park") this.#park(message, "Client explicitly NAK'ed message.\nNacked from HTTP");
      else this.#retry(message);
    }
    this.#markCheckpoint(this.config.maxCheckPointCount);
  }

  /** The server looks at its timeouts once a second. */
  tick() {
    const now = this.#clock.now();
    const expired = [...this.#outstanding].filter(([, { expires }]) => expires <= now).map(([id]) => id);
    this.settle(expired, "retry");
    const { checkPointAfterMilliseconds, minCheckPointCount } = this.config;
    if (now - this.#checkpointedAt >= checkPointAfterMilliseconds) this.#markCheckpoint(minCheckPointCount);
  }

  replayParked() {
    const parked = this.#store.stream(this.parkedStream);
    for (const resolved of this.#store.read(this.parkedStream, 0, Infinity)) {
      this.#enqueue({ resolved, retries: 0, expires: 0 });
    }
    parked.metadata = { $tb: parked.last + 1 };
    this.#hasReplayed = true;
  }

  counters() {
    const { last } = this.#store.stream(this.stream);
    const unread = Math.max(0, last + 1 - this.#firstUnread());
    return {
      status: unread > this.config.bufferSize ? "Behind" : "Live",
      averageItemsPerSecond: 0,
      totalItemsProcessed: this.#givenOut,
      countSinceLastMeasurement: 0,
      lastProcessedEventNumber: this.#checkpoint,
      lastKnownEventNumber: last,
      readBufferCount: Math.min(unread, this.config.bufferSize),
      liveBufferCount: Math.min(last + 1 - this.#liveFrom, this.config.liveBufferSize),
      retryBufferCount: this.#retries.length,
      totalInFlightMessages: 0,
      outstandingMessagesCount: this.#outstanding.size,
    };
  }

  #firstUnread() {
    return Math.max(this.#next, this.#store.stream(this.stream).first);
  }

  #retry(message: Message) {
    const { maxRetryCount } = this.config;
    if (message.retries >= maxRetryCount) this.#park(message, `Reached retry count of ${maxRetryCount}`);
    else this.#enqueue({ ...message, retries: message.retries + 1 });
  }

  #enqueue(message: Message) {
    this.#retries.splice(this.#retries.findLastIndex((each) => numberOf(each) <= numberOf(message)) + 1, 0, message);
  }

  #park(message: Message, reason: string) {
    const { event, link } = message.resolved;
    const added = new Date(this.#clock.now()).toISOString().replace("Z", "+00:00");
    const metadata = JSON.stringify(
      { added, reason, subscriptionEventNumber: numberOf(message) || undefined },
      null,
      2,
    );
    const data = Buffer.from(event ? `${event.number}@${event.stream}` : String(link?.data));
    this.#store.append(this.parkedStream, [{ id: randomUUID(), type: "$>", data, metadata, isJson: false }]);
  }

  #markCheckpoint(leastAdvance: number) {
    if (this.#givenOut === 0 || this.#next - 1 - this.#checkpoint < leastAdvance) return;
    const unsettled = [...this.#outstanding.values(), ...this.#retries].map(numberOf);
    const settled = unsettled.reduce((lowest, number) => Math.min(lowest, number), this.#next) - 1;
    if (settled - this.#checkpoint < leastAdvance) return;
    this.#checkpoint = settled;
    this.#checkpointedAt = this.#clock.now();
  }
}
