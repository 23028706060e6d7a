import type { Body, Outgoing } from "../transport/port.ts";
import { newToken } from "../transport/token.ts";

export interface Address {
  readonly type: string;
  readonly key: string | undefined;
  readonly to: string | undefined;
  readonly delay: number | undefined;
  readonly note?: string | undefined;
}

/** One publish, with its place in its key's order. */
export class Ticket implements Outgoing {
  readonly type: string;
  readonly key: string | undefined;
  readonly to: string | undefined;
  readonly delay: number | undefined;
  readonly note: string | undefined;
  readonly token: string = newToken();
  readonly issuedAt: number = performance.now();
  body: Body = "";
  partition: number | undefined = undefined;
  /** The next publish of the same key. */
  successor: Ticket | undefined = undefined;
  behindAnother = false;
  filled = false;
  inFlight = false;
  refusedAt: number | undefined = undefined;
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
