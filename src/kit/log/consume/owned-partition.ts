import type { PageStore } from "../../../port/driver.ts";
import type { Claim } from "../../../port/transport.ts";
import type { AssignmentController } from "../../assignment.ts";
import { isAnyStaying } from "../../membership/roster.ts";
import { Checkpoint, type CheckpointRef } from "./checkpoint.ts";
import { ExclusiveClaim, type ExclusiveSetup } from "./exclusive-claim.ts";
import { LogRouteStore } from "./route-store.ts";

interface OwnedLog extends Omit<ExclusiveSetup, "progress" | "store" | "crashes" | "changed"> {
  /** It is lost as soon as the checkpoint turns out to have another owner. */
  readonly assignment: AssignmentController;
  readonly ref: CheckpointRef;
  /** The checkpoint is in here for as long as it is held. */
  readonly open: Set<Checkpoint>;
  head(): Promise<number>;
  /** For a route that has a store, with the key of its group's roster. */
  readonly stored?: { readonly pageStore: PageStore; readonly roster: string };
}

/** Consumes a log from its checkpoint, and leaves the checkpoint for the next owner. */
export async function consumeOwned(owned: OwnedLog, consume: (claim: Claim) => Promise<void>): Promise<void> {
  let checkpoint: Checkpoint | undefined;
  let claim: ExclusiveClaim | undefined;
  try {
    checkpoint = await Checkpoint.takeOver(owned.ref, owned.assignment);
    owned.open.add(checkpoint);
    const { progress, changed, crashes: count } = checkpoint;
    const crashes = count > 0 ? { count, through: await owned.head() } : undefined;
    const { stored, ref } = owned;
    const store =
      stored && new LogRouteStore(stored.pageStore, ref, checkpoint, () => isAnyStaying(ref.stateStore, stored.roster));
    // The spread goes last: an object that begins with one gets a hidden class of its own, of about a kilobyte.
    claim = new ExclusiveClaim({ progress, store, crashes, changed, ...owned });
    await consume(claim);
  } finally {
    if (checkpoint) owned.open.delete(checkpoint);
    await Promise.all([checkpoint?.release(), claim?.close()]);
  }
}
