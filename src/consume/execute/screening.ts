import { type EventDefinition, revisionOf, versionOf } from "../../event/define.ts";
import type { BusEvent } from "../../event/envelope.ts";
import { timerNameOf } from "../../event/names.ts";
import { schemaMismatch } from "../../event/schema.ts";
import { upcast } from "../../event/upcast.ts";
import { type Awaitable, andThen, isThenable } from "../../support/async.ts";
import type { Job } from "../schedule/job.ts";
import type { ConsumerSettings, Listener } from "../settings.ts";
import { INTERRUPTED, type Outcome } from "./attempt.ts";
import type { Decoder } from "./decoder.ts";
import { type GateTransaction, type PendingVersions, VersionGate } from "./version-gate.ts";

/** All that comes before a handler: the upcasters, the schema, the filters, the `ttl` and the version gate. */
export class Screening {
  readonly #settings: ConsumerSettings;
  readonly #decoder: Decoder;
  readonly #gate = new VersionGate();

  constructor(settings: ConsumerSettings, decoder: Decoder) {
    this.#settings = settings;
    this.#decoder = decoder;
  }

  /** Undefined lets the job through. */
  screen(job: Job, pending: PendingVersions | undefined, tx?: GateTransaction): Awaitable<Outcome | undefined> {
    const { listener, route, stage } = job;
    const delivery = stage === "handler" ? job.delivery : undefined;
    if (!route.claim.held(delivery)) return route.claim.held() ? { kind: "released" } : INTERRUPTED;
    job.useEvent(this.#decoder);
    if (!listener) return { kind: "no-handler" };
    const checked = listener.definition && prepare(job.event, listener.definition);
    if (stage !== "handler") return checked;
    if (isThenable(checked)) return this.#judgeAfter(checked, job, pending, tx);
    if (checked) return checked;
    return this.#settings.filter || listener.filter || listener.gate
      ? this.#judge(job, pending, tx)
      : this.#expiry(job);
  }

  /** Apart from `screen`, where a closure would cost every event an allocation. */
  #judgeAfter(
    checked: PromiseLike<Outcome | undefined>,
    job: Job,
    pending?: PendingVersions,
    tx?: GateTransaction,
  ): Awaitable<Outcome | undefined> {
    return checked.then((outcome) => outcome ?? this.#judge(job, pending, tx));
  }

  async #judge(job: Job, pending?: PendingVersions, tx?: GateTransaction): Promise<Outcome | undefined> {
    const { filter } = this.#settings;
    const listener = job.listener as Listener;
    if (filter && !(await filter(job.event))) return { kind: "filtered" };
    if (listener.filter && !(await listener.filter(job.event))) return { kind: "filtered" };
    return this.#expiry(job) ?? (listener.gate && (await this.#gate.judge(listener.gate, job, pending, tx)));
  }

  #expiry(job: Job): Outcome | undefined {
    const ttl = Math.min(job.event.ttl ?? Infinity, this.#settings.ttl ?? Infinity);
    if (ttl === Infinity || job.note?.replayed || timerNameOf(job.event.type)) return undefined;
    return (this.#decoder.lagOf(job) ?? 0) > ttl ? { kind: "expired" } : undefined;
  }
}

function accept(event: BusEvent, definition: EventDefinition, data: unknown): Outcome | undefined {
  event.data = data;
  try {
    event.version ??= versionOf(definition, data);
    return undefined;
  } catch (error) {
    return { kind: "invalid", error };
  }
}

function prepare(event: BusEvent, definition: EventDefinition): Awaitable<Outcome | undefined> {
  const known = revisionOf(definition);
  if (event.revision === known) return validate(event, definition);
  return event.revision > known ? { kind: "no-handler" } : validateOlder(event, definition);
}

async function validateOlder(event: BusEvent, definition: EventDefinition): Promise<Outcome | undefined> {
  try {
    event.data = await upcast(definition, event.revision, event.data);
  } catch (error) {
    return { kind: "invalid", error };
  }
  event.revision = revisionOf(definition);
  return validate(event, definition);
}

function validate(event: BusEvent, definition: EventDefinition): Awaitable<Outcome | undefined> {
  if (!definition.schema) return accept(event, definition, event.data);
  return andThen(definition.schema["~standard"].validate(event.data), (result) =>
    result.issues
      ? { kind: "invalid", error: schemaMismatch(event.type, result.issues) }
      : accept(event, definition, result.value),
  );
}
