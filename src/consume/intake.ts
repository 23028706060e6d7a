import { LanebusError } from "../errors.ts";
import { versionOf } from "../event/define.ts";
import { type BusEvent, bareEvent, plainData, readEnvelope, unreadableEvent } from "../event/envelope.ts";
import { toKey } from "../event/names.ts";
import { isThenable } from "../support/async.ts";
import { messageOf } from "../support/describe.ts";
import { isRecord } from "../support/options.ts";
import type { Connection, Delivery } from "../transport/port.ts";
import { newToken } from "../transport/token.ts";
import { Job } from "./job.ts";
import { type ExternalNote, type Note, readNote } from "./note.ts";
import type { Route } from "./route.ts";
import type { ConsumerSettings, ExternalSettings } from "./settings.ts";

export function externalNoteOf({ delivery, note, event }: Job): ExternalNote | undefined {
  const { external, type } = delivery;
  const message = external ? { ...external, type, origin: external.origin() } : note?.external;
  return message && { ...message, anonymous: (message.anonymous && event.id === message.id) || undefined };
}

/** Turns deliveries into jobs. */
export class Intake {
  readonly #settings: ConsumerSettings;
  readonly #connection: Connection;

  constructor(settings: ConsumerSettings, connection: Connection) {
    this.#settings = settings;
    this.#connection = connection;
  }

  /** Never throws: what cannot be read is a job on its way to the dead letters. */
  admit(route: Route, delivery: Delivery): Job {
    const noteText = delivery.note;
    const note = noteText === undefined ? undefined : readNote(noteText);
    try {
      const job = new Job(route, delivery, note, this.read(delivery, note));
      job.listener = this.#settings.listeners.match(job.event.type);
      return job;
    } catch (error) {
      const external = delivery.external ?? note?.external;
      const event = unreadableEvent(external?.id || newToken(), note?.external?.type ?? delivery.type, delivery.body);
      if (external) event.source = this.#settings.external?.source ?? event.source;
      const job = new Job(route, delivery, note, event);
      job.giveUp("dead-letter", "unreadable", error);
      return job;
    }
  }

  read(delivery: Delivery, note: Note | undefined): BusEvent {
    const { external } = this.#settings;
    return external && (delivery.external || note?.external)
      ? this.#readExternal(external, delivery, note)
      : readEnvelope(delivery.body);
  }

  lagOf({ due }: Job): number | undefined {
    return due === undefined ? undefined : Math.max(0, this.#connection.now() - due);
  }

  /** The broker's message; for an external one that was replayed, as it first came. */
  rawOf(delivery: Delivery, note: Note | undefined): unknown {
    return (note?.external && this.#connection.revive?.(note.external.origin, delivery.body)) ?? delivery.raw;
  }

  #readExternal({ source, decode, key }: ExternalSettings, delivery: Delivery, note: Note | undefined): BusEvent {
    const message = (delivery.external ?? note?.external) as Pick<ExternalNote, "id" | "metadata">;
    try {
      const decoded = decode ? decode(this.rawOf(delivery, note)) : {};
      if (!isRecord(decoded) || isThenable(decoded)) throw new Error("decode must return { type, data } at once");
      const event = bareEvent({
        // An empty id is no id, and a stored note may hold one too.
        id: String(decoded.id ?? "") || message.id || newToken(),
        type: String(decoded.type ?? note?.external?.type ?? delivery.type),
        source,
        data: "data" in decoded ? decoded.data : plainData(delivery.body),
      });
      event.metadata = { ...(decoded.metadata ?? message.metadata) };
      const listener = this.#settings.listeners.match(event.type);
      // `key` is written for the types that the group handles, and may well throw on the others.
      if (key && listener) event.key = toKey(key(event), event.type);
      if (listener?.definition && !listener.definition.schema)
        event.version = versionOf(listener.definition, event.data);
      return event;
    } catch (cause) {
      throw new LanebusError(
        "UNREADABLE",
        `A message from "${source}" could not be read: ${messageOf(cause)}. Fix decode or key, and replay it.`,
        { cause },
      );
    }
  }
}
