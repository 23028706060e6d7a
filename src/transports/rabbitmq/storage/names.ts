import { LanebusError } from "../../../errors.ts";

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

/** The exchanges and queues of a namespace. No name that a user gives holds "/" or "@", so none collide. */
export class Names {
  readonly namespace: string;
  readonly events: string;
  readonly control: string;

  constructor(namespace: string) {
    this.namespace = namespace;
    this.events = `lanebus/${namespace}`;
    this.control = this.own("control");
  }

  own(part: string): string {
    return `${this.events}/@${part}`;
  }

  ofGroup(group: string, part: string | RouteId): string {
    return `${this.events}/${group}/${part ?? "shared"}`;
  }
}
