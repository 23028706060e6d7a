import type { Metadata } from "../../event/envelope.ts";
import type { HandlerTransaction } from "../../port/store.ts";
import { type AbortListener, WATCH_ABORT } from "../../support/abort-watch.ts";
import type { Awaitable } from "../../support/async.ts";
import { DELIVERY } from "../../support/instrumenting.ts";
import type { Context, Failure } from "../handler.ts";
import type { Job } from "../schedule/job.ts";
import type { PublishFn } from "../settings.ts";
import type { Attempt } from "./attempt.ts";
import type { Decoder } from "./decoder.ts";

/** What a context acts through. */
export interface Scope {
  readonly publish: PublishFn;
  readonly tx?: HandlerTransaction;
  /** Goes round the handler itself, inside any middleware. */
  readonly watch?: (handler: () => Awaitable<unknown>) => Promise<void>;
  /** Adds to a single event's context, before middleware sees it. */
  readonly extend?: (ctx: Context) => void;
}

/** Functions are handed out by getters, so that they survive destructuring yet cost nothing when unused. */
export class JobContext implements Context {
  readonly id: string;
  readonly type: string;
  readonly key: string | undefined;
  readonly version: number | undefined;
  readonly revision: number;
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
  readonly #attempt: Attempt;
  readonly #job: Job;
  readonly #scope: Scope;
  readonly #decoder: Decoder;

  constructor(attempt: Attempt, job: Job, group: string, decoder: Decoder, scope: Scope) {
    const { event, attempts, failure } = job;
    this.id = event.id;
    this.type = event.type;
    this.key = event.key;
    this.version = event.version;
    this.revision = event.revision;
    this.data = event.data;
    this.metadata = event.metadata;
    this.time = event.time;
    this.source = event.source;
    this.correlationId = event.correlationId;
    this.causationId = event.causationId;
    this.traceparent = event.traceparent;
    this.group = group;
    this.attempt = failure ? Math.max(1, attempts) : attempts + 1;
    this.failure = failure;
    this.#attempt = attempt;
    this.#job = job;
    this.#scope = scope;
    this.#decoder = decoder;
  }

  get signal(): AbortSignal {
    return this.#attempt.signal;
  }

  [WATCH_ABORT](listener: AbortListener): void {
    this.#attempt.watchAbort(listener);
  }

  get [DELIVERY](): object {
    return this.#job;
  }

  get tx(): HandlerTransaction | undefined {
    return this.#scope.tx;
  }

  get lag(): number | undefined {
    return this.#decoder.lagOf(this.#job);
  }

  get raw(): unknown {
    const { delivery, note } = this.#job;
    return this.#decoder.rawOf(delivery, note);
  }

  get ack(): Context["ack"] {
    return () => this.#attempt.ack();
  }

  get publish(): Context["publish"] {
    return (event, data, options) => this.#scope.publish(undefined, event, data, options, this.#job.event);
  }

  get send(): Context["send"] {
    return (group, event, data, options) => this.#scope.publish(group ?? "", event, data, options, this.#job.event);
  }
}
