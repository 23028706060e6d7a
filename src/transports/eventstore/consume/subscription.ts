import { LanebusError } from "../../../errors.ts";
import { describe } from "../../../support/describe.ts";
import { type HttpClient, type HttpResponse, jsonOf } from "../client/http.ts";
import { feedOf } from "../storage/streams.ts";
import { type FeedEntry, TOMBSTONE } from "./entry.ts";

/** The most events in one read, and so many ids are known to fit the URL of an ack. */
export const LARGEST_BATCH = 100;

interface SubscriptionConfig {
  resolveLinktos: boolean;
  /** -1 is the end of the stream. */
  startFrom: number;
  /** Later versions give the start here too. */
  startPosition?: string | undefined;
  messageTimeoutMilliseconds: number;
  maxRetryCount: number;
  minCheckPointCount: number;
}

export interface SubscriptionInfo {
  config: SubscriptionConfig;
  status: string;
  lastProcessedEventNumber: number;
  /** In later versions. Null for no checkpoint. */
  lastCheckpointedEventPosition?: string | null;
  readBufferCount: number;
  retryBufferCount: number;
  outstandingMessagesCount: number;
  /** From version 20 on. */
  parkedMessageCount?: number;
}

export type AckAction = "ack" | "Retry" | "Park";

/**
 * Every event below this number is settled. Undefined if it started at the end and has no checkpoint yet, or
 * if its stream was deleted for good.
 */
export function floorOf(info: SubscriptionInfo): number | undefined {
  const { config, lastProcessedEventNumber: checkpoint } = info;
  if (checkpoint === TOMBSTONE) return undefined;
  // Later versions say 0 for no checkpoint too.
  if (checkpoint > 0 || info.lastCheckpointedEventPosition === "0") return checkpoint + 1;
  return config.startFrom < 0 ? undefined : config.startFrom;
}

/** With AtomPub off, nothing else says that the stream was deleted for good. */
export function checkNotDeleted(stream: string, { lastProcessedEventNumber }: SubscriptionInfo): void {
  if (lastProcessedEventNumber !== TOMBSTONE) return;
  throw new LanebusError("RESOURCE_LOST", `The stream ${describe(stream)} was deleted for good. Consume another one.`);
}

/** One persistent subscription. It is never updated, since that resets its other settings and repeats events. */
export class Subscription {
  readonly stream: string;
  readonly name: string;
  readonly #client: HttpClient;
  readonly #path: string;

  constructor(client: HttpClient, stream: string, name: string) {
    this.stream = stream;
    this.name = name;
    this.#client = client;
    this.#path = `/subscriptions/${encodeURIComponent(stream)}/${encodeURIComponent(name)}`;
  }

  /** Undefined if there is no such subscription, here and in `pull`. */
  async info(): Promise<SubscriptionInfo | undefined> {
    return this.#get("info", "application/json", jsonOf<SubscriptionInfo>);
  }

  /** Leaves an existing one as it is. */
  async create(config: SubscriptionConfig): Promise<void> {
    const headers = { "content-type": "application/json" };
    await this.#client.call({ method: "PUT", path: this.#path, headers, body: JSON.stringify(config), allow: [409] });
  }

  /** Oldest first. */
  async pull(count: number): Promise<FeedEntry[] | undefined> {
    const feed = await this.#get(`${count}?embed=body`, "application/vnd.eventstore.competingatom+json", feedOf);
    return feed?.entries.reverse();
  }

  async settle(action: AckAction, ids: readonly string[]): Promise<void> {
    const list = ids.map(encodeURIComponent).join(",");
    const query = action === "ack" ? `ack?ids=${list}` : `nack?ids=${list}&action=${action}`;
    await this.#client.call({ method: "POST", path: `${this.#path}/${query}` });
  }

  async delete(): Promise<void> {
    await this.#client.call({ method: "DELETE", path: this.#path, allow: [404] });
  }

  async #get<Shape>(suffix: string, accept: string, read: (answer: HttpResponse) => Shape): Promise<Shape | undefined> {
    const path = `${this.#path}/${suffix}`;
    const answer = await this.#client.call({ method: "GET", path, headers: { accept }, allow: [404] });
    return answer.status === 404 ? undefined : read(answer);
  }
}
