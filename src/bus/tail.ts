import { type BusEvent, readOrUnreadable } from "../event/envelope.ts";
import { checkPattern } from "../event/names.ts";
import { ignore, onAbort } from "../support/async.ts";
import { aFunction, aSignal, checkOptions } from "../support/options.ts";
import { newToken } from "../support/token.ts";
import type { BrokerClient } from "./broker-client.ts";

export interface TailOptions {
  /** Ends the loop, with no error. So do `break` and `bus.stop()`. */
  signal?: AbortSignal;
  /** Called when the tail listens again after an outage in which the broker kept nothing for it. */
  onGap?(): void;
}

export async function openTail(
  broker: BrokerClient,
  pattern: string,
  options: TailOptions,
): Promise<AsyncIterableIterator<BusEvent>> {
  checkPattern(pattern);
  checkOptions("tail()", options, { signal: aSignal, onGap: aFunction });
  const { signal } = options;
  // As with a hook, one that throws changes nothing.
  const onGap = (): void => void Promise.resolve().then(options.onGap).catch(ignore);
  const tap = await broker.use((connection) => connection.tap(pattern, onGap));
  let closing: Promise<void> | undefined;
  const close = (): Promise<void> => {
    signal?.removeEventListener("abort", close);
    closing ??= tap.close().catch(ignore);
    return closing;
  };
  if (signal) onAbort(signal, close);

  async function* read(): AsyncGenerator<BusEvent> {
    for (let deliveries = await tap.read(); deliveries && !closing; deliveries = await tap.read()) {
      for (const { type, body } of deliveries) if (!closing) yield readOrUnreadable(newToken(), type, body);
    }
    await close();
  }

  // A generator's own `return` would wait for the next event, and would do nothing before the first.
  const events = read();
  const tail: AsyncIterableIterator<BusEvent> = {
    next: () => events.next(),
    return: () => close().then(() => events.return(undefined)),
    [Symbol.asyncIterator]: () => tail,
  };
  return tail;
}
