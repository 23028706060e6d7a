import type { Attributes } from "@opentelemetry/api";
import type { Site } from "../support/instrumenting.ts";

export const DESTINATION = "messaging.destination.name";
const TEMPLATE = "messaging.destination.template";
export const GROUP = "messaging.consumer.group.name";

type Operation = "publish" | "process" | "fallback";

/** Those that take few values, as a metric's must. A new object each time: adding to it is far cheaper than a spread. */
function labelsOf(site: Site, type: string | undefined, group: string | undefined): Attributes {
  const attributes: Attributes = { "messaging.system": "lanebus" };
  const template = type === undefined ? undefined : site.templateOf(type);
  if (template !== undefined) attributes[TEMPLATE] = template;
  else if (type !== undefined) attributes[DESTINATION] = type;
  if (group !== undefined) attributes[GROUP] = group;
  if (site.server) {
    attributes["server.address"] = site.server.address;
    attributes["server.port"] = site.server.port;
  }
  return attributes;
}

export function attributesOf(site: Site, operation: Operation, type: string | undefined, group?: string): Attributes {
  const attributes = labelsOf(site, type, group);
  attributes["messaging.operation.name"] = operation;
  attributes["messaging.operation.type"] = operation === "publish" ? "send" : "process";
  return attributes;
}

export function deadLetterAttributes(site: Site, type: string, group: string, reason: string): Attributes {
  return { ...labelsOf(site, type, group), "lanebus.reason": reason };
}

/** Backends group spans by name, so it takes as few values as a metric's attributes. */
export function spanName(operation: Operation, labels: Attributes): string {
  const destination = labels[TEMPLATE] ?? labels[DESTINATION];
  return destination === undefined ? operation : `${operation} ${destination}`;
}
