import type { BusEvent, DeadLetter } from "../index.ts";
import { explain } from "../support/describe.ts";
import { showable } from "../support/showable.ts";

/** JSON has no bytes. */
export function eventAsJson(event: BusEvent): object {
  const shown = { ...event, data: showable(event.data), metadata: showable(event.metadata) };
  const { data, ...rest } = shown;
  return data instanceof Uint8Array ? { ...rest, dataBase64: Buffer.from(data).toString("base64") } : shown;
}

export function letterAsJson({ body: _, ...letter }: DeadLetter): object {
  return { ...letter, event: eventAsJson(letter.event) };
}

export function dataAsText({ data }: BusEvent, indent = 0): string {
  if (data instanceof Uint8Array) return `${data.length} bytes: ${JSON.stringify(Buffer.from(data).toString())}`;
  return JSON.stringify(showable(data), undefined, indent) ?? "-";
}

export function whyDead({ reason, error }: DeadLetter): string {
  return reason === "failed" ? explain(error) : `(${reason}) ${explain(error)}`;
}
