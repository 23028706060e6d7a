import type { Body, Outgoing } from "../port/transport.ts";
import { newToken } from "../support/token.ts";

export interface Address {
  readonly type: string;
  readonly key: string | undefined;
  readonly to: string | undefined;
  readonly delay: number | undefined;
  readonly note?: string | undefined;
}

/** A publish on its way through middleware, which may publish too, and wait for that. */
export interface MiddlewareCall {
  /** Rises from one of the application's calls to the next. Those that middleware makes share their parent's. */
  readonly order: number;
  /** The publish whose middleware made this one. */
  readonly parent: MiddlewareCall | undefined;
  /** Its places, until the middleware calls `next`. */
  places: PendingPublish[];
}

/** One publish, with its place in its key's order. */
export class PendingPublish implements Outgoing {
  readonly type: string;
  readonly key: string | undefined;
  readonly to: string | undefined;
  readonly delay: number | undefined;
  readonly note: string | undefined;
  readonly issuedAt: number = performance.now();
  token: string = newToken();
  body: Body = "";
  partition: number | undefined = undefined;
  /** The publishes of the same key before and after it. */
  predecessor: PendingPublish | undefined = undefined;
  successor: PendingPublish | undefined = undefined;
  /** Set if it goes through middleware. */
  call: MiddlewareCall | undefined = undefined;
  filled = false;
  inFlight = false;
  refusedAt: number | undefined = undefined;
  /** When it was sent in a run. If that did not store it, it goes on by itself. */
  ranAt: number | undefined = undefined;
  /** Undefined once the caller has had its answer. */
  answer: ((error?: unknown) => void) | undefined;

  constructor(address: Address, answer: (error?: unknown) => void) {
    this.type = address.type;
    this.key = address.key;
    this.to = address.to;
    this.delay = address.delay;
    this.note = address.note;
    this.answer = answer;
  }
}
