import { LanebusError } from "../../../errors.ts";
import { STEP } from "../delays/levels.ts";

export const MAX_NAME_BYTES = 255;

/** A partition, or undefined for the shared route. */
export type RouteId = number | undefined;

function wordOf(route: RouteId): string {
  return route === undefined ? "shared" : String(route);
}

export function routesOf(partitions: number): RouteId[] {
  return [undefined, ...Array.from({ length: partitions }, (_, partition) => partition)];
}

/** A topic exchange matches whole words, so a colon has to end one. */
function wordsOf(type: string): string {
  const words = type.includes(":") ? type.replaceAll(":", ":.") : type;
  if (words.length <= MAX_NAME_BYTES - "shared..#".length) return words;
  throw new LanebusError("INVALID_NAME", `"${type}" has too many colons for a RabbitMQ routing key. Use fewer.`);
}

/** Has two words or more, unlike a `groupKey`. */
export function eventKey(route: RouteId, type: string): string {
  return `${wordOf(route)}.${wordsOf(type)}`;
}

export function bindingKey(route: RouteId | "*", pattern: string): string {
  return `${route === "*" ? route : wordOf(route)}.${wordsOf(pattern)}${pattern.endsWith("*") ? ".#" : ""}`;
}

/** One word, so that no pattern matches it. */
export function groupKey(group: string, route: RouteId | "dead"): string {
  return `${group.replaceAll(".", "~")}/${route ?? "shared"}`;
}

/** What one reading of a whole queue holds is hidden from another, so they take turns under this lock. */
export function readerLock(queue: string): string {
  return `${queue}/reader`;
}

/** The exchanges and queues of a namespace. No name that a user gives holds "/" or "@", so none collide. */
export class Names {
  readonly namespace: string;
  readonly events: string;
  readonly control: string;
  /** The exchange where delayed events come out, and its queue. */
  readonly due: string;
  /** Holds a spare of the bindings of broadcast instances, which no record lists. */
  readonly copies: string;
  /** Takes the groups' bindings while the main exchange is declared again. */
  readonly standIn: string;
  /** An exchange that is absent while the namespace is being declared, so that half of it is not taken for all. */
  readonly whole: string;
  /** Held to declare the namespace, or to delete it. */
  readonly setupLock: string;

  constructor(namespace: string) {
    this.namespace = namespace;
    this.events = `lanebus/${namespace}`;
    this.control = this.own("control");
    this.due = this.own("due");
    this.copies = this.own("copies");
    this.standIn = this.own("stand-in");
    this.whole = this.own("whole");
    this.setupLock = this.own("setup");
  }

  own(part: string): string {
    return `${this.events}/@${part}`;
  }

  /** The exchange and the queue of a delay level. Below the lowest is `due`. */
  level(wait: number): string {
    return wait < STEP ? this.due : this.own(`wait/${wait}`);
  }

  ofGroup(group: string, part: string | RouteId): string {
    return `${this.events}/${group}/${part ?? "shared"}`;
  }
}
