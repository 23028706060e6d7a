import type { EventDefinition, GroupDescription, HandlerDescription } from "../index.ts";
import { checkOptions, checkValue, invalidOption, rule, someText } from "../support/options.ts";
import { findDefinitions } from "./definitions.ts";
import { dataSchemaOf, type JsonSchema } from "./json-schema.ts";

export interface AsyncApiOptions {
  /** Default: the `service` of the first bus, or "Events". */
  title?: string;
  /** Of your API. Default "1.0.0". */
  version?: string;
  description?: string;
}

type Section = Record<string, Record<string, unknown>>;

export interface AsyncApiDocument {
  asyncapi: "3.0.0";
  info: { title: string; version: string; description?: string };
  defaultContentType: string;
  channels: Section;
  operations: Section;
  components: { messages: Section; schemas: Section };
}

const MODES: Record<GroupDescription["mode"], string> = {
  ordered: "One instance handles each event, and a key's events run in order.",
  unordered: "One instance handles each event, in no set order.",
  broadcast: "Every running instance gets each event.",
};

/** AsyncAPI allows few characters in an id. The escape is one-to-one, so that names which differ never collide. */
function idOf(name: string): string {
  return name.replace(/[^\w.-]|_(?=[0-9a-f]{4})/g, (unit) => `_${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

function ref(...path: string[]): { $ref: string } {
  return { $ref: `#/${path.join("/")}` };
}

function envelopeOf(pattern: string, event: EventDefinition | undefined, data: JsonSchema): JsonSchema {
  const text = { type: "string" };
  const prefix = pattern.slice(0, -1).replaceAll(".", "\\.");
  const revision = event?.revision ?? 1;
  const required = [event?.key && "partitionkey", revision > 1 && "datarevision"].filter(Boolean);
  return {
    type: "object",
    required: ["specversion", "id", "type", "source", ...required],
    properties: {
      specversion: { ...text, const: "1.0" },
      id: { ...text },
      type: pattern.endsWith("*") ? { ...text, pattern: `^${prefix}` } : { ...text, const: pattern },
      source: { ...text },
      time: { ...text, format: "date-time" },
      partitionkey: { ...text, description: "Events with one key are handled in order." },
      ...(event?.version && { entityversion: { ...text, description: "The entity's version, in decimal." } }),
      ...(revision > 1 && { datarevision: { ...text, const: String(revision), description: "Of the data's shape." } }),
      correlationid: { ...text },
      causationid: { ...text },
      traceparent: { ...text },
      metadata: { ...text, description: "A JSON object, as JSON text." },
      data,
    },
  };
}

/** Gives a reference to the event's data schema, or the schema that allows anything. */
function addData({ components }: AsyncApiDocument, event: EventDefinition | undefined): JsonSchema {
  if (!event) return {};
  const place = ref("components", "schemas", idOf(event.type));
  const schema = dataSchemaOf(event, place.$ref);
  if (schema) components.schemas[idOf(event.type)] = schema;
  return schema ? place : {};
}

function addChannel(document: AsyncApiDocument, pattern: string, event: EventDefinition | undefined): string {
  const id = idOf(pattern);
  const payload = envelopeOf(pattern, event, addData(document, event));
  document.components.messages[id] = { name: pattern, payload };
  document.channels[id] = { address: pattern, messages: { [id]: ref("components", "messages", id) } };
  return id;
}

/** Other software's messages have no envelope. */
function addSource(document: AsyncApiDocument, source: string, { pattern, event }: HandlerDescription): string {
  const id = idOf(`external:${source}`);
  const message = { name: pattern, contentType: "application/json", payload: addData(document, event) };
  const messages = { ...(document.channels[id]?.messages as Section | undefined), [idOf(pattern)]: message };
  // In an address, AsyncAPI takes braces for parameters, and refuses a query or a fragment.
  document.channels[id] = { address: /[{}?#]/.test(source) ? null : source, title: source, messages };
  return id;
}

/**
 * An AsyncAPI 3 document for the event definitions, buses and groups that it finds in `exports`: a module, or any
 * object or array. It connects to nothing.
 */
export function asyncApi(exports: object, options: AsyncApiOptions = {}): AsyncApiDocument {
  const anyObject = rule("a module, an object or an array", (value) => typeof value === "object" && value !== null);
  checkValue("The first argument of asyncApi()", exports, anyObject);
  checkOptions("asyncApi()", options, { title: someText, version: someText, description: someText });
  const { events, groups, service } = findDefinitions(exports);
  if (events.size + groups.size === 0) {
    throw invalidOption("There is nothing to describe. Export event definitions, a bus with groups, or groups.");
  }
  const { title = service ?? "Events", version = "1.0.0", description } = options;
  const document: AsyncApiDocument = {
    asyncapi: "3.0.0",
    info: { title, version, ...(description && { description }) },
    defaultContentType: "application/cloudevents+json",
    channels: {},
    operations: {},
    components: { messages: {}, schemas: {} },
  };
  for (const event of events.values()) addChannel(document, event.type, event);
  for (const { name, mode, external, handlers } of groups.values()) {
    for (const handler of handlers) {
      const { pattern, bound } = handler;
      const channel =
        external === undefined
          ? addChannel(document, pattern, events.get(pattern))
          : addSource(document, external, handler);
      document.operations[idOf(`${name} ${pattern}`)] = {
        action: "receive",
        title: `${name} receives ${pattern}`,
        description: `${MODES[mode]}${bound ? "" : " It gets only what is sent to the group."}`,
        channel: ref("channels", channel),
        messages: [ref("channels", channel, "messages", idOf(pattern))],
        tags: [{ name }],
      };
    }
  }
  return document;
}
