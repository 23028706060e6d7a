import { Fragment, type VNode } from "preact";
import type { EventView, Excerpt } from "../../protocol.ts";
import { count } from "../format.ts";

const FORMAT_NOTES = { json: "", text: "not JSON", hex: "bytes, in hex" };

function layOut({ text, format, clipped }: Excerpt): string {
  if (format === "hex") return text.replace(/../g, "$& ");
  return format === "json" && text && !clipped ? JSON.stringify(JSON.parse(text), null, 2) : text;
}

export function Block({ title, excerpt }: { title: string; excerpt: Excerpt }): VNode {
  const notes = [FORMAT_NOTES[excerpt.format], excerpt.clipped && `first ${count(excerpt.text.length)} characters`];
  return (
    <>
      <h3>
        {title} <span class="muted">{notes.filter(Boolean).join(", ")}</span>
      </h3>
      <pre>{layOut(excerpt) || "(none)"}</pre>
    </>
  );
}

/** Leaves out what is not known. */
export function Facts({ facts }: { facts: Record<string, string | number | undefined> }): VNode {
  const known = Object.entries(facts).filter(([, value]) => value !== undefined);
  return (
    <dl>
      {known.map(([name, value]) => (
        <Fragment key={name}>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </Fragment>
      ))}
    </dl>
  );
}

export function EventDetails({ event }: { event: EventView }): VNode {
  const facts = {
    Type: event.type,
    Key: event.key,
    Version: event.version,
    Revision: event.revision > 1 ? event.revision : undefined,
    "Event id": event.id,
    Source: event.source,
    Published: event.time,
    Correlation: event.correlationId === event.id ? undefined : event.correlationId,
    "Caused by": event.causationId,
    Trace: event.traceparent,
  };
  return (
    <>
      <h3>Event</h3>
      <Facts facts={facts} />
      <Block title="Data" excerpt={event.data} />
      {event.metadata.text !== "{}" && <Block title="Metadata" excerpt={event.metadata} />}
    </>
  );
}

export function Key({ value }: { value: string | undefined }): VNode {
  return value === undefined ? <span class="muted">no key</span> : <code title={value}>{value}</code>;
}
