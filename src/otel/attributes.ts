import type { Attributes } from "@opentelemetry/api";

const DESTINATION = "messaging.destination.name";
const GROUP = "messaging.consumer.group.name";

type Operation = "publish" | "process" | "fallback";

/** A new object each time, which a span may add to. That is far cheaper than spreading one into another. */
export function attributesOf(operation: Operation, type: string | undefined, group?: string): Attributes {
  const attributes: Attributes = {
    "messaging.system": "lanebus",
    "messaging.operation.name": operation,
    "messaging.operation.type": operation === "publish" ? "send" : "process",
  };
  if (type !== undefined) attributes[DESTINATION] = type;
  if (group !== undefined) attributes[GROUP] = group;
  return attributes;
}

export function deadLetterAttributes(type: string, group: string, reason: string): Attributes {
  return { "messaging.system": "lanebus", [DESTINATION]: type, [GROUP]: group, "lanebus.reason": reason };
}
