import type { EventDefinition } from "../event/define.ts";
import type { BusEvent, Metadata } from "../event/envelope.ts";
import type { Published } from "../publish/publisher.ts";
import type { PublishOptions } from "../publish/request.ts";
import type { HandlerTransaction } from "../store/port.ts";
import { type AbortListener, WATCH_ABORT } from "../support/abort-watch.ts";
import type { Awaitable } from "../support/async.ts";
import type { Failure } from "./failure.ts";
import type { Intake } from "./intake.ts";
import type { Job } from "./job.ts";
import type { ConsumerSettings } from "./settings.ts";
import type { Turn } from "./turn.ts";

/** A group, or its name. */
export type GroupRef = string | { readonly name: string };

export interface Publishing {
  /** Resolves once the broker has stored the event. */
  publish<Input>(event: EventDefinition<Input>, data: NoInfer<Input>, options?: PublishOptions): Promise<Published>;
  /** The same, to one group alone, whatever its bindings. */
  send<Input>(
    group: GroupRef,
    event: EventDefinition<Input>,
    data: NoInfer<Input>,
    options?: PublishOptions,
  ): Promise<Published>;
}

/** A handler's second argument. Its `publish` and `send` carry the correlation on. */
export interface Context<Data = unknown> extends Readonly<Omit<BusEvent<Data>, "ttl">>, Publishing {
  readonly group: string;
  /** From 1. */
  readonly attempt: number;
  /** Aborts on a timeout, when this instance may have lost the event's partition, and when `stop` runs out of time. */
  readonly signal: AbortSignal;
  /** How long ago the event first became due, by the broker's clock. Undefined if nothing says when that was. */
  readonly lag: number | undefined;
  /** The broker's message. */
  readonly raw: unknown;
  /** In a fallback, why the event was given up on. */
  readonly failure: Failure | undefined;
  /** In a group with `inbox`, the transaction that `publish` and `send` write in too. */
  readonly tx: HandlerTransaction | undefined;
  /** Settles the event in a group with `ack: "manual"`. Elsewhere it does nothing. */
  ack(): void;
}

/** A batch handler's second argument. */
export interface BatchContext<Data = unknown> {
  readonly group: string;
  /** The context of each item, in the same order. */
  readonly events: readonly Context<Data>[];
  /** Aborts on a timeout, when this instance may have lost any event's partition, and when `stop` runs out of time. */
  readonly signal: AbortSignal;
  /** In a group with `inbox`, the one transaction of the whole batch. */
  readonly tx: HandlerTransaction | undefined;
}

/** What the handlers of a group with `inbox` can count on. */
export interface InTransaction {
  readonly tx: HandlerTransaction;
}

/** What a context acts through. */
export interface Scope {
  readonly outlet: Outlet;
  readonly tx?: HandlerTransaction;
  /** Goes round the handler itself, inside any middleware. */
  readonly watch?: (handler: () => Awaitable<unknown>) => Promise<void>;
}

/** The way back to the bus. */
export type Outlet = (
  to: GroupRef | undefined,
  event: EventDefinition,
  data: unknown,
  options: PublishOptions | undefined,
  cause: BusEvent | undefined,
) => Promise<Published>;

/** Functions are handed out by getters, so that they survive destructuring yet cost nothing when unused. */
export class TurnContext implements Context {
  readonly id: string;
  readonly type: string;
  readonly key: string | undefined;
  readonly version: number | undefined;
  readonly data: unknown;
  readonly metadata: Metadata;
  readonly time: string | undefined;
  readonly source: string;
  readonly correlationId: string;
  readonly causationId: string | undefined;
  readonly traceparent: string | undefined;
  readonly group: string;
  readonly attempt: number;
  readonly failure: Failure | undefined;
  readonly #turn: Turn;
  readonly #job: Job;
  readonly #scope: Scope;
  readonly #intake: Intake;

  constructor(turn: Turn, job: Job, settings: ConsumerSettings, intake: Intake, scope: Scope) {
    const { event, attempts, failure } = job;
    this.id = event.id;
    this.type = event.type;
    this.key = event.key;
    this.version = event.version;
    this.data = event.data;
    this.metadata = event.metadata;
    this.time = event.time;
    this.source = event.source;
    this.correlationId = event.correlationId;
    this.causationId = event.causationId;
    this.traceparent = event.traceparent;
    this.group = settings.group;
    this.attempt = failure ? Math.max(1, attempts) : attempts + 1;
    this.failure = failure;
    this.#turn = turn;
    this.#job = job;
    this.#scope = scope;
    this.#intake = intake;
  }

  get signal(): AbortSignal {
    return this.#turn.signal;
  }

  [WATCH_ABORT](listener: AbortListener): void {
    this.#turn.watchAbort(listener);
  }

  get tx(): HandlerTransaction | undefined {
    return this.#scope.tx;
  }

  get lag(): number | undefined {
    return this.#intake.lagOf(this.#job);
  }

  get raw(): unknown {
    const { delivery, note } = this.#job;
    return this.#intake.rawOf(delivery, note);
  }

  get ack(): Context["ack"] {
    return () => this.#turn.ack();
  }

  get publish(): Context["publish"] {
    return (event, data, options) => this.#scope.outlet(undefined, event, data, options, this.#job.event);
  }

  get send(): Context["send"] {
    return (group, event, data, options) => this.#scope.outlet(group ?? "", event, data, options, this.#job.event);
  }
}
