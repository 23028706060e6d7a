import { randomUUID } from "node:crypto";
import type { Clock } from "./clock.ts";
import { author, entryOf, link, updatedOf } from "./feed.ts";
import { laterCounters } from "./later.ts";
import { bare, encode, json, NOT_FOUND, type Reply, type Request, UUID } from "./reply.ts";
import { originalOf, type Store } from "./store.ts";
import { type Config, DEFAULTS, Subscription } from "./subscription.ts";

const FEED = "application/vnd.eventstore.competingatom";
const STRATEGIES = ["RoundRobin", "DispatchToSingle", "Pinned"];
const STALL_TIME = 10_000;
const OUTCOMES: Record<number, [statusText: string, result: string]> = {
  200: ["OK", "Success"],
  201: ["Created", "Success"],
  404: ["Not Found", "DoesNotExist"],
  409: ["Conflict", "AlreadyExists"],
  500: ["Internal Server Error", "Fail"],
};

function outcome(status: number, reason = "", headers?: Record<string, string>): Reply {
  const [statusText, result] = OUTCOMES[status] as [string, string];
  return {
    ...json({ correlationId: randomUUID(), reason, result, msgTypeId: 0 }, undefined, headers),
    status,
    statusText,
  };
}

/** A setting that is left out, or 0, gets its default. */
function configOf(body: Buffer): Config {
  const given = Object.entries(JSON.parse(body.toString())).filter(([name, value]) => name in DEFAULTS && value);
  const config: Config = { ...DEFAULTS, ...Object.fromEntries(given) };
  return { ...config, preferRoundRobin: config.namedConsumerStrategy === "RoundRobin" };
}

function urlOf({ stream, name }: Subscription, base: string) {
  return `${base}/subscriptions/${encode(stream)}/${encode(name)}`;
}

function summaryOf(subscription: Subscription, base: string) {
  const { stream, name } = subscription;
  return {
    links: [{ href: `${urlOf(subscription, base)}/info`, rel: "detail" }],
    eventStreamId: stream,
    groupName: name,
    parkedMessageUri: `${base}/streams/%24persistentsubscription-${encode(stream)}::${encode(name)}-parked`,
    getMessagesUri: `${urlOf(subscription, base)}/1`,
  };
}

export class SubscriptionsApi {
  readonly all = new Map<string, Subscription>();
  readonly #store: Store;
  readonly #clock: Clock;

  constructor(store: Store, clock: Clock) {
    this.#store = store;
    this.#clock = clock;
  }

  answer(request: Request): Reply | Promise<Reply> {
    const { method, parts, query, base } = request;
    const [stream = "", name = "", verb, id] = parts;
    const key = `${stream}::${name}`;
    const subscription = this.all.get(key);
    if (parts.length === 1) return this.#list(stream, base);
    if (parts.length === 2 && (method === "PUT" || method === "POST")) return this.#configure(request, key);
    if (parts.length === 2 && method === "DELETE") {
      if (!subscription) return outcome(404, `Group '${name}' does not exist.`);
      this.all.delete(key);
      this.#store.delete(subscription.parkedStream, "soft");
      return outcome(200);
    }
    if (method === "POST" && (verb === "ack" || verb === "nack")) {
      const ids = id ? [id] : (query.get("ids") ?? "").split(",");
      if (!ids.every((each) => UUID.test(each))) return bare(400, "messageid should be a properly formed guid");
      subscription?.settle(ids, verb === "ack" ? verb : (query.get("action") ?? "").toLowerCase());
      return bare(202, "");
    }
    if (method === "POST" && verb === "replayParked") {
      subscription?.replayParked();
      return subscription ? outcome(200) : outcome(404, `Unable to locate '${key}'`);
    }
    if (method !== "GET" || parts.length > 3 || !subscription) return NOT_FOUND;
    if (verb !== "info") return this.#read(request, subscription, verb ?? "1");
    const summary = summaryOf(subscription, base);
    summary.links.push({ href: `${urlOf(subscription, base)}/replayParked`, rel: "replayParked" });
    const parked = this.#store.read(subscription.parkedStream, 0, Infinity).length;
    const later = laterCounters(request.version, subscription, parked);
    return json({ ...summary, config: subscription.config, ...subscription.counters(), ...later, connections: [] });
  }

  #list(stream: string, base: string) {
    const summaries = [...this.all.values()]
      .filter((subscription) => subscription.stream === stream)
      .map((subscription) => {
        const { status, totalItemsProcessed, lastProcessedEventNumber, lastKnownEventNumber } = subscription.counters();
        const counters = { status, totalItemsProcessed, lastProcessedEventNumber, lastKnownEventNumber };
        const idle = { averageItemsPerSecond: 0, connectionCount: 0, totalInFlightMessages: 0 };
        return { ...summaryOf(subscription, base), ...counters, ...idle };
      });
    return json(summaries);
  }

  #configure({ method, parts: [stream = "", name = ""], body, base, version }: Request, key: string) {
    const config = configOf(body);
    if (version !== "5.0.11") config.startFrom = Number(JSON.parse(String(body)).startPosition ?? config.startFrom);
    const { bufferSize, readBatchSize, namedConsumerStrategy: strategy } = config;
    const headers = { location: encodeURI(`${base}/subscriptions/${stream}/${name}`) };
    const existing = this.all.get(key);
    if (bufferSize <= readBatchSize) {
      return bare(400, `BufferSize (${bufferSize}) must be larger than ReadBatchSize (${readBatchSize})`);
    }
    if (!STRATEGIES.includes(strategy)) return outcome(500, `Consumer strategy ${strategy} does not exist.`, headers);
    if (method === "PUT") {
      if (existing) return outcome(409, `Group '${name}' already exists.`, headers);
      this.all.set(key, new Subscription(this.#store, this.#clock, stream, name, config));
      return outcome(201, "", headers);
    }
    if (!existing) return outcome(404, `Group '${name}' does not exist.`, headers);
    existing.config = config;
    existing.restart();
    return outcome(200, "", headers);
  }

  async #read(request: Request, subscription: Subscription, size: string): Promise<Reply> {
    const { headers, base, hold } = request;
    const count = Number(size);
    const asJson = headers.accept === `${FEED}+json`;
    if (!asJson && headers.accept !== "*/*") return bare(406, "Requested URI is not available in requested format");
    if (!(Number.isInteger(count) && count >= 1 && count <= 100)) {
      return bare(400, `Message count must be an integer between 1 and 100 'count' ='${size}'`);
    }
    const events = subscription.take(count);
    if (!events) return hold(STALL_TIME).then(() => bare(408, "Server was unable to handle request in time"));
    const self = urlOf(subscription, base);
    const ids = events.map((event) => originalOf(event).id);
    const forAll =
      ids.length > 0 ? ["ack", "nack"].map((verb) => link(`${self}/${verb}?ids=${ids}`, `${verb}All`)) : [];
    const entries = events.map((event, index) => {
      const entry = entryOf(event, request);
      entry.links.push(link(`${self}/ack/${ids[index]}`, "ack"), link(`${self}/nack/${ids[index]}`, "nack"));
      return entry;
    });
    const feed = {
      title: `Messages for '${subscription.stream}/${subscription.name}'`,
      id: self,
      updated: updatedOf(events[0]?.event && events.at(-1)?.event),
      author,
      headOfStream: false,
      links: [...forAll, link(`${self}/${count}`, "previous"), link(self, "self")],
      entries: entries.reverse(),
    };
    if (asJson) return json(feed, `${FEED}+json`);
    // Only the XML of an empty feed was recorded, so entries are left out.
    const links = feed.links.map(({ uri, relation }) => `<link href="${uri}" rel="${relation}" />`).join("");
    const head = `<title>${feed.title}</title><id>${self}</id><updated>${feed.updated}</updated><author><name>${author.name}</name></author>`;
    const body = `<?xml version="1.0" encoding="utf-8"?><feed xmlns="http://www.w3.org/2005/Atom">${head}${links}</feed>`;
    return { ...json({}, `${FEED}+xml`), body };
  }
}
