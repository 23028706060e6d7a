import { LanebusError } from "../../errors.ts";
import { revisionOf, versionOf } from "../../event/define.ts";
import {
  type BusEvent,
  bareEvent,
  plainData,
  readEnvelope,
  readRevision,
  salvageKey,
  unreadableEvent,
} from "../../event/envelope.ts";
import { snapshot } from "../../event/json.ts";
import { toKey } from "../../event/names.ts";
import type { Connection, Delivery } from "../../port/transport.ts";
import { isThenable } from "../../support/async.ts";
import { inEmptyContext } from "../../support/async-context.ts";
import { messageOf } from "../../support/describe.ts";
import { isRecord } from "../../support/options.ts";
import { newToken } from "../../support/token.ts";
import { ageOf } from "../age.ts";
import { type ExternalNote, type Note, readNote } from "../note.ts";
import { Job } from "../schedule/job.ts";
import type { Route } from "../schedule/route.ts";
import type { ConsumerSettings, ExternalSettings } from "../settings.ts";

/** Turns deliveries into jobs. */
export class Decoder {
  readonly #settings: ConsumerSettings;
  readonly #connection: Connection;

  constructor(settings: ConsumerSettings, connection: Connection) {
    this.#settings = settings;
    this.#connection = connection;
  }

  /** Never throws: what cannot be read is a job on its way to the dead letters. */
  jobOf(route: Route, delivery: Delivery): Job {
    const noteText = delivery.note;
    const note = noteText === undefined ? undefined : readNote(noteText);
    try {
      const event = this.decode(delivery, note);
      return new Job(route, delivery, note, event, this.#settings.listeners.match(event.type));
    } catch (error) {
      const external = delivery.external ?? note?.external;
      const event = unreadableEvent(external?.id || newToken(), note?.external?.type ?? delivery.type, delivery.body);
      if (external) event.source = this.#settings.external?.source ?? event.source;
      else event.key = salvageKey(delivery.body);
      const job = new Job(route, delivery, note, event);
      job.giveUp("dead-letter", "unreadable", error);
      return job;
    }
  }

  decode(delivery: Delivery, note: Note | undefined): BusEvent {
    const { external } = this.#settings;
    return external && (delivery.external || note?.external)
      ? inEmptyContext(() => this.#readExternal(external, delivery, note))
      : readEnvelope(delivery.body);
  }

  lagOf({ due }: Job): number | undefined {
    return due === undefined ? undefined : Math.max(0, ageOf(this.#connection, due));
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
      event.revision = readRevision(decoded.revision, "revision");
      // What a handler does to it must not reach the note, which a retry reads again.
      event.metadata = snapshot({ ...(decoded.metadata ?? message.metadata) });
      const listener = this.#settings.listeners.match(event.type);
      // `key` is written for the types that the group handles, and may well throw on the others.
      if (key && listener) event.key = toKey(key(event), event.type);
      const definition = listener?.definition;
      if (definition && !definition.schema && event.revision === revisionOf(definition))
        event.version = versionOf(definition, event.data);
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
