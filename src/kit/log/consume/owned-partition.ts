import type { Claim } from "../../../port/transport.ts";
import { AssignmentController } from "../../assignment.ts";
import { Checkpoint, type CheckpointPlace } from "./checkpoint.ts";
import { TrackClaim, type TrackSetup } from "./partition-claim.ts";

interface OwnedTrack extends Omit<TrackSetup, "progress" | "crashes" | "changed"> {
  readonly place: CheckpointPlace;
  /** The checkpoint is in here for as long as it is held. */
  readonly open: Set<Checkpoint>;
}

/** Consumes a track from its checkpoint, and leaves the checkpoint for the next owner. */
export async function consumeOwned(owned: OwnedTrack, consume: (claim: Claim) => Promise<void>): Promise<void> {
  const { controller, detach } = AssignmentController.within(owned.assignment);
  let checkpoint: Checkpoint | undefined;
  let claim: TrackClaim | undefined;
  try {
    checkpoint = await Checkpoint.takeOver(owned.place, controller);
    owned.open.add(checkpoint);
    const { progress, changed, crashes: count } = checkpoint;
    const crashes = count > 0 ? { count, through: await owned.track.head() } : undefined;
    claim = new TrackClaim({ ...owned, assignment: controller, progress, crashes, changed });
    await consume(claim);
  } finally {
    if (checkpoint) owned.open.delete(checkpoint);
    await Promise.all([checkpoint?.release(), claim?.close()]).finally(detach);
  }
}
