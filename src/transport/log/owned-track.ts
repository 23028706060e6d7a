import { Duty } from "../duty.ts";
import type { Claim } from "../port.ts";
import { Checkpoint, type CheckpointPlace } from "./checkpoint.ts";
import { TrackClaim, type TrackSetup } from "./track-claim.ts";

interface OwnedTrack extends Omit<TrackSetup, "progress" | "crashes" | "changed"> {
  readonly place: CheckpointPlace;
  /** The checkpoint is in here for as long as it is held. */
  readonly open: Set<Checkpoint>;
}

/** Consumes a track from its checkpoint, and leaves the checkpoint for the next owner. */
export async function consumeOwned(owned: OwnedTrack, consume: (claim: Claim) => Promise<void>): Promise<void> {
  const { duty, detach } = Duty.within(owned.tenure);
  let checkpoint: Checkpoint | undefined;
  let claim: TrackClaim | undefined;
  try {
    checkpoint = await Checkpoint.takeOver(owned.place, duty);
    owned.open.add(checkpoint);
    const { progress, changed, crashes: count } = checkpoint;
    const crashes = count > 0 ? { count, through: await owned.track.head() } : undefined;
    claim = new TrackClaim({ ...owned, tenure: duty, progress, crashes, changed });
    await consume(claim);
  } finally {
    if (checkpoint) owned.open.delete(checkpoint);
    await Promise.all([checkpoint?.release(), claim?.close()]).finally(detach);
  }
}
