import { Fragment, type VNode } from "preact";
import type { EventView, Excerpt } from "../../protocol.ts";
import { count, visible } from "../format.ts";
import { linkTo } from "../route.ts";
import { Copy } from "./copy.tsx";

const FORMAT_NOTES = { json: "", text: "not JSON", hex: "bytes, in hex" };
const WORTH_COPYING = ["Key", "Event id", "Letter id", "Correlation", "Trace"];
const KEY_END = 40;

function layOut({ text, format, clipped }: Excerpt): string {
  if (format === "hex") return text.replace(/../g, "$& ");
  return format === "json" && text && !clipped ? JSON.stringify(JSON.parse(text), null, 2) : text;
}

export function Block({ title, excerpt }: { title: string; excerpt: Excerpt }): VNode {
  const notes = [FORMAT_NOTES[excerpt.format], excerpt.clipped && `first ${count(excerpt.text.length)} characters`];
  return <Text title={title} note={notes.filter(Boolean).join(", ")} text={layOut(excerpt)} />;
}

/** Long text scrolls within its own box, so that what follows stays in reach. */
export function Text({ title, note, text }: { title: string; note?: string; text: string }): VNode {
  return (
    <>
      <div class="caption">
        <h3>
          {title} <span class="muted">{note}</span>
        </h3>
        {text && <Copy what={title} text={text} />}
      </div>
      <pre>{text || "(none)"}</pre>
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
          <dd>
            <span>{name === "Key" ? <KeyLink value={String(value)} /> : value}</span>
            {WORTH_COPYING.includes(name) && <Copy what={name} text={String(value)} />}
          </dd>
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

/** Long keys often differ only at their ends, so the middle goes. */
export function Key({ value }: { value: string | undefined }): VNode {
  if (value === undefined) return <span class="muted">no key</span>;
  const marks = [...value];
  const shown = marks.length > 2 * KEY_END ? [...marks.slice(0, KEY_END), "…", ...marks.slice(-KEY_END)] : marks;
  return <code title={visible(value)}>{shown.join("")}</code>;
}

export function KeyLink({ value }: { value: string | undefined }): VNode {
  const key = <Key value={value} />;
  return value === undefined ? key : <a href={linkTo("key", { key: value })}>{key}</a>;
}
