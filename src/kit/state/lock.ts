import { hasCode } from "../../errors.ts";
import type { StateStore } from "../../port/driver.ts";
import { unavailable } from "../../port/errors.ts";
import type { Assignment } from "../../port/transport.ts";
import { Condition, ignore, onAbort } from "../../support/async.ts";
import { after } from "../../support/time.ts";
import { GroupMember } from "../membership/group-member.ts";

/**
 * Runs `work` once no other process holds the key's lease, unless `stop` aborts first. A holder that dies loses the
 * lease in `leaseTime`. So does one that is frozen or cut off, and its `checkLease` then throws.
 */
export async function exclusively(
  stateStore: StateStore,
  key: string,
  stop: AbortSignal | undefined,
  work: (checkLease: () => void) => Promise<void>,
): Promise<void> {
  const changed = new Condition();
  let lease: Assignment | undefined;
  let fault: Error | undefined;
  const member = new GroupMember(stateStore, {
    key,
    partitions: 1,
    standby: true,
    own(_, assignment): Promise<void> {
      lease ??= assignment;
      changed.notify();
      return new Promise((resolve) => onAbort(assignment.draining, resolve));
    },
    report(error): void {
      fault = error;
      changed.notify();
    },
  });
  // A heartbeat's timer does not keep the process alive.
  const releaseProcess = stateStore.leaseTime === Infinity ? ignore : after(Infinity, ignore);
  stop?.addEventListener("abort", changed.notify);
  try {
    await member.join();
    while (!lease && !fault && !stop?.aborted) await changed.wait();
    if (stop?.aborted) return;
    // A full broker refuses the lease too, and would stay full if what frees its space waited for that.
    if (!lease && !hasCode(fault, "BROKER_FULL")) throw fault;
    await work(() => {
      if (lease?.held() === false && !hasCode(fault, "BROKER_FULL"))
        throw unavailable("The call has stopped, as this process was frozen or cut off for longer than its lease");
    });
  } finally {
    stop?.removeEventListener("abort", changed.notify);
    await member.leave();
    releaseProcess();
  }
}
