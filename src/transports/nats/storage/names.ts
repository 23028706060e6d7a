import { createHash } from "node:crypto";
import { escapeName, unescapeName } from "../../../kit/names.ts";
import { SHARED_ROUTE } from "../../../port/driver.ts";

export type StreamKind = "events" | "delayed" | "dead" | "state";

export const Header = {
  messageId: "Nats-Msg-Id",
  expectedRevision: "Nats-Expected-Last-Subject-Sequence",
  expectedLastId: "Nats-Expected-Last-Msg-Id",
  batchId: "Nats-Batch-Id",
  batchSequence: "Nats-Batch-Sequence",
  batchCommit: "Nats-Batch-Commit",
  note: "Lanebus-Note",
  /** On a delayed event: milliseconds from when it was stored. */
  delay: "Lanebus-Delay",
  /** On an event that was delayed: when it fell due, in epoch milliseconds. */
  due: "Lanebus-Due",
  /** On the first part of a split message: how many of the joined bytes are the note. The body follows. */
  noteSize: "Lanebus-Note-Size",
  /** On a part of a split message: the sequence of the next, in the stream of dead letters. */
  rest: "Lanebus-Rest",
} as const;

/** No escaped name is a lone underscore. */
const EVERYONE = "_";
const SHARED_WORD = "s";
const MAX_CONSUMER_NAME = 255;
const MAX_CACHED_SUBJECTS = 10_000;

export interface SubjectAddress {
  readonly route: number;
  readonly to: string | undefined;
  readonly type: string;
}

/** The streams, consumers and subjects of a namespace. Part of the wire format. */
export class Names {
  readonly #word: string;
  readonly #addresses = new Map<string, SubjectAddress>();

  constructor(namespace: string) {
    this.#word = escapeName(namespace);
  }

  stream(kind: StreamKind): string {
    return `LANEBUS_${kind.toUpperCase()}_${this.#word}`;
  }

  /** Upper case divides the parts, since escaped names have none. */
  consumer(group: string): string {
    const name = `LANEBUS_${this.#word}_GROUP_${escapeName(group)}`;
    return name.length <= MAX_CONSUMER_NAME ? name : `LANEBUS_GROUP_${createHash("sha256").update(name).digest("hex")}`;
  }

  /** `lanebus.<namespace>.<kind>.<rest>` */
  subject(kind: StreamKind | "signal", rest: string): string {
    return `lanebus.${this.#word}.${kind}.${rest}`;
  }

  /** `lanebus.<namespace>.<kind>.<route>.<addressee>.<type>` */
  event(kind: "events" | "delayed", route: number, to: string | undefined, type: string): string {
    return this.subject(kind, `${routeWord(route)}.${to === undefined ? EVERYONE : escapeName(to)}.${type}`);
  }

  routeFilter(route: number): string {
    return this.subject("events", `${routeWord(route)}.*.>`);
  }

  addressOf(subject: string): SubjectAddress {
    let address = this.#addresses.get(subject);
    if (address) return address;
    const [, , , route = "", to = EVERYONE, ...type] = subject.split(".");
    address = {
      route: /^\d+$/.test(route) ? Number(route) + 1 : SHARED_ROUTE,
      to: to === EVERYONE ? undefined : unescapeName(to),
      type: type.join("."),
    };
    if (this.#addresses.size >= MAX_CACHED_SUBJECTS) this.#addresses.clear();
    this.#addresses.set(subject, address);
    return address;
  }
}

export function isEventStream(name: string): boolean {
  return name.startsWith("LANEBUS_EVENTS_");
}

function routeWord(route: number): string {
  return route === SHARED_ROUTE ? SHARED_WORD : String(route - 1);
}
