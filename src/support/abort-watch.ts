import { onAbort } from "./async.ts";

/** A method of a handler's context that tells of an abort. Making its `signal` would cost about as much as a span. */
export const WATCH_ABORT: unique symbol = Symbol.for("lanebus.watchAbort");

export type AbortListener = (reason: unknown) => void;

export interface Abortable {
  readonly signal: AbortSignal;
  [WATCH_ABORT]?(listener: AbortListener): void;
}

export function watchAbort(subject: Abortable, listener: AbortListener): void {
  if (subject[WATCH_ABORT]) subject[WATCH_ABORT](listener);
  else onAbort(subject.signal, () => listener(subject.signal.reason));
}
