import type { PageStore } from "../../../port/driver.ts";
import type { Claim } from "../../../port/transport.ts";
import { AssignmentController } from "../../assignment.ts";
import { isAnyStaying } from "../../membership/roster.ts";
import { Checkpoint, type CheckpointRef } from "./checkpoint.ts";
import { ExclusiveClaim, type ExclusiveSetup } from "./exclusive-claim.ts";
import { LogRouteStore } from "./route-store.ts";

interface OwnedLog extends Omit<ExclusiveSetup, "progress" | "store" | "crashes" | "changed"> {
  readonly ref: CheckpointRef;
  /** The checkpoint is in here for as long as it is held. */
  readonly open: Set<Checkpoint>;
  head(): Promise<number>;
  /** For a route that has a store, with the key of its group's roster. */
  readonly stored?: { readonly pageStore: PageStore; readonly roster: string };
}

/** Consumes a log from its checkpoint, and leaves the checkpoint for the next owner. */
export async function consumeOwned(owned: OwnedLog, consume: (claim: Claim) => Promise<void>): Promise<void> {
  const { controller, detach } = AssignmentController.within(owned.assignment);
  let checkpoint: Checkpoint | undefined;
  let claim: ExclusiveClaim | undefined;
  try {
    checkpoint = await Checkpoint.takeOver(owned.ref, controller);
    owned.open.add(checkpoint);
    const { progress, changed, crashes: count } = checkpoint;
    const crashes = count > 0 ? { count, through: await owned.head() } : undefined;
    const { stored, ref } = owned;
    const store =
      stored && new LogRouteStore(stored.pageStore, ref, checkpoint, () => isAnyStaying(ref.stateStore, stored.roster));
    claim = new ExclusiveClaim({ ...owned, assignment: controller, progress, store, crashes, changed });
    await consume(claim);
  } finally {
    if (checkpoint) owned.open.delete(checkpoint);
    await Promise.all([checkpoint?.release(), claim?.close()]).finally(detach);
  }
}
