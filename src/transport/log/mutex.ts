import { hasCode } from "../../errors.ts";
import { Bell, ignore, onAbort } from "../../support/async.ts";
import { after } from "../../support/time.ts";
import { unavailable } from "../errors.ts";
import type { Tenure } from "../port.ts";
import type { Ledger } from "./ledger.ts";
import { Seat } from "./seat.ts";

/**
 * Runs `work` once no other process holds the key's lease, unless `stop` aborts first. A holder that dies loses the
 * lease in `leaseTime`. So does one that is frozen or cut off, and its `checkLease` then throws.
 */
export async function exclusively(
  ledger: Ledger,
  key: string,
  stop: AbortSignal | undefined,
  work: (checkLease: () => void) => Promise<void>,
): Promise<void> {
  const changed = new Bell();
  let lease: Tenure | undefined;
  let fault: Error | undefined;
  const seat = new Seat(ledger, {
    key,
    slots: 1,
    standby: true,
    standing: async () => ({ version: 0, complete: true }),
    own(_, tenure): Promise<void> {
      lease ??= tenure;
      changed.ring();
      return new Promise((resolve) => onAbort(tenure.draining, resolve));
    },
    report(error): void {
      fault = error;
      changed.ring();
    },
  });
  // A heartbeat's timer does not keep the process alive.
  const releaseProcess = ledger.leaseTime === Infinity ? ignore : after(Infinity, ignore);
  stop?.addEventListener("abort", changed.ring);
  try {
    await seat.take();
    while (!lease && !fault && !stop?.aborted) await changed.wait();
    if (stop?.aborted) return;
    // A full broker refuses the lease too, and would stay full if what makes room waited for that.
    if (!lease && !hasCode(fault, "BROKER_FULL")) throw fault;
    await work(() => {
      if (lease?.held() === false && !hasCode(fault, "BROKER_FULL"))
        throw unavailable("The call has stopped, as this process was frozen or cut off for longer than its lease");
    });
  } finally {
    stop?.removeEventListener("abort", changed.ring);
    await seat.leave();
    releaseProcess();
  }
}
