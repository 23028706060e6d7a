import { randomUUID } from "node:crypto";
import { readBatch } from "./batch.ts";
import { author, entryOf, link, updatedOf } from "./feed.ts";
import { bare, encode, json, NOT_FOUND, type Reply, type Request } from "./reply.ts";
import { ANY_VERSION, type NewEvent, type Store } from "./store.ts";

const MIB = 1024 * 1024;
const FEED = "application/vnd.eventstore.atom+json";
const FOR_EVER = { "cache-control": "max-age=31536000, public" };
const PLAIN = { "content-type": "text/plain; charset=utf-8" };
const NO_EVENT: Reply = { ...NOT_FOUND, headers: PLAIN, body: "{}" };

function uncached(last: number) {
  return { etag: `"${last};-1"`, "cache-control": "max-age=0, no-cache, must-revalidate" };
}

export function streamsApi(store: Store, request: Request): Reply | Promise<Reply> {
  const { method, parts, base, headers } = request;
  const [name = "", second, third, count] = parts;
  if (parts.length === 2 && second === "") {
    const moved = { "content-type": "; charset=utf-8", location: `${base}/streams/${encode(name)}`, ...FOR_EVER };
    return { status: 307, statusText: "", headers: moved, body: "Moved Permanently" };
  }
  if (method === "POST" && parts.length === 1) return append(store, request, name, headers["es-eventid"]);
  if (method === "POST" && parts.length === 3 && second === "incoming") return append(store, request, name, third);
  if (parts.length === 2 && second === "metadata") return metadata(store, request, name);
  if (method === "DELETE" && parts.length === 1) {
    store.delete(name, headers["es-harddelete"] === "true" ? "hard" : "soft");
    return bare(204, "Stream deleted");
  }
  if (method !== "GET") return bare(405, "Method Not Allowed");
  if (parts.length === 1) return page(store, request, name, "head", "backward", "20");
  if (parts.length === 2) return single(store, request, name, Number(second));
  if (parts.length !== 4 || (third !== "forward" && third !== "backward")) return NOT_FOUND;
  return page(store, request, name, second as string, third, count as string);
}

function eventsOf({ headers, body, base }: Request, name: string, id: string | undefined): NewEvent[] | Reply {
  const mediaType = headers["content-type"]?.split(";")[0];
  if (mediaType === "application/vnd.eventstore.events+json") {
    const events = readBatch(body);
    return typeof events === "string" ? bare(400, events) : events;
  }
  const isJson = mediaType === "application/json";
  if (!isJson && mediaType !== "application/octet-stream") return bare(415, "Invalid or missing Content-Type");
  if (!id) {
    const location = `${base}/streams/${encode(name)}/incoming/${randomUUID()}`;
    return { ...bare(307, "Temporary Redirect", { ...PLAIN, location }), body: "Forwarding to idempotent URI" };
  }
  const type = headers["es-eventtype"];
  if (!type) return bare(400, "Must include an event type with the request either in body or as ES-EventType header.");
  // JSON is read as text, which replaces the bytes that are not UTF-8.
  return [{ id, type, data: isJson ? Buffer.from(body.toString()) : body, metadata: "", isJson }];
}

function append(store: Store, request: Request, name: string, id: string | undefined): Reply {
  const expected = Number(request.headers["es-expectedversion"] ?? ANY_VERSION);
  if (!Number.isInteger(expected)) return bare(400, "ES-ExpectedVersion header in wrong format.");
  const events = eventsOf(request, name, id);
  if (!Array.isArray(events)) return events;
  const stream = store.stream(name);
  const largest = events.reduce((size, { data }) => Math.max(size, data.length), 0);
  if (largest > 16 * MIB) return bare(400, "Record is too big");
  if (stream.deleted === "hard") return bare(410, "Stream deleted");
  const first = store.append(name, events, expected);
  // The real server, too, refuses it only after it has stored it.
  if (largest > 4 * MIB) return bare(413, "Too large events received. Limit is 4mb");
  if (first === undefined) return bare(400, "Wrong expected EventNumber", { "es-currentversion": `${stream.last}` });
  return bare(201, "Created", { location: `${request.base}/streams/${encode(name)}/${first}` });
}

function metadata(store: Store, request: Request, name: string): Reply {
  const history = store.stream(`$$${name}`);
  if (request.method === "GET") {
    return history.exists ? json(store.stream(name).metadata, undefined, uncached(history.last)) : NO_EVENT;
  }
  const reply = append(store, request, `$$${name}`, request.headers["es-eventid"]);
  if (reply.status === 201) store.stream(name).metadata = JSON.parse(String(history.events.at(-1)?.data));
  return reply;
}

function single(store: Store, { headers }: Request, name: string, number: number): Reply {
  if (store.stream(name).deleted === "hard") return bare(410, "Deleted");
  const event = store.read(name, number, number + 1)[0]?.event;
  if (!event) return NO_EVENT;
  const type = headers.accept === "application/octet-stream" ? headers.accept : "application/json; charset=utf-8";
  return { ...bare(200, "OK", { "content-type": type, ...FOR_EVER }), body: event.data };
}

async function page(store: Store, request: Request, name: string, start: string, way: string, size: string) {
  const { base, headers } = request;
  const count = Number(size);
  const wait = Number(headers["es-longpoll"] ?? 0);
  if (!(Number.isInteger(count) && count > 0)) {
    return bare(400, `'${size}' is not valid count. Should be positive integer`);
  }
  if (!Number.isInteger(wait)) return bare(400, "ES-LongPoll header in wrong format.");
  if (count > 4096) return bare(500, "Read size too big, should be less than 4096 items");
  const stream = store.stream(name);
  const forward = way === "forward";
  if (forward && wait > 0 && Number(start) > stream.last) {
    await request.hold(wait * 1000, (wake) => store.onAppend(name, wake));
  }
  if (stream.deleted === "hard") return bare(410, "Deleted");
  if (!stream.exists) return NOT_FOUND;

  const { last } = stream;
  const from = start === "head" ? last : Number(start);
  const [low, high] = forward ? [from, from + count] : [from - count + 1, from + 1];
  const events = store.read(name, low, high);
  const atEnd = forward ? high > last : start === "head";
  const self = `${base}/streams/${encode(name)}`;
  const hasOlder = forward ? low > 0 : low > 0 && from >= stream.first;
  const older = [link(`${self}/0/forward/${count}`, "last"), link(`${self}/${low - 1}/backward/${count}`, "next")];
  const newer = link(`${self}/${Math.min(high, last + 1)}/forward/${count}`, "previous");
  const feed = {
    title: `Event stream '${name}'`,
    id: self,
    updated: updatedOf(events.at(forward ? 0 : -1)?.event),
    streamId: name,
    author,
    headOfStream: atEnd,
    selfUrl: forward ? undefined : self,
    eTag: !forward && atEnd ? `${last};-1` : undefined,
    links: [
      link(self, "self"),
      link(`${self}/head/backward/${count}`, "first"),
      ...(hasOlder ? older : []),
      ...(forward && atEnd && events.length === 0 ? [] : [newer]),
      link(`${self}/metadata`, "metadata"),
    ],
    entries: events.reverse().map((event) => entryOf(event, request)),
  };
  return json(feed, FEED, atEnd ? uncached(last) : FOR_EVER);
}
