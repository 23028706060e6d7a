import { taskGroup } from "../../../kit/assignment.ts";
import { type Checkpoint, readCheckpoint } from "../../../kit/log/consume/checkpoint.ts";
import { consumeOwned } from "../../../kit/log/consume/owned-partition.ts";
import { floorOf } from "../../../kit/log/consume/progress.ts";
import { keys } from "../../../kit/state/keys.ts";
import type { Assignment, Delivery } from "../../../port/transport.ts";
import { withBodies } from "../consume/bodies.ts";
import { deliveryOf, type FeedEntry } from "../consume/entry.ts";
import { StreamLog, type StreamLogSetup } from "../consume/stream-log.ts";
import { Member } from "./member.ts";

/** A member of a group with a key. The one that holds the lease reads the stream as a log, and the rest stand by. */
export class StreamMember extends Member {
  readonly #checkpoints = new Set<Checkpoint>();

  override async flush(): Promise<void> {
    await Promise.all([...this.#checkpoints].map((checkpoint) => checkpoint.flush()));
  }

  override problem(): string | undefined {
    return super.problem() ?? this.groupMember.problem();
  }

  /** The source's one reader also takes the replays, so that they share its lanes. */
  protected override own(assignment: Assignment): Promise<void> {
    const { session, consume } = this.setup;
    const { streams, packer, report } = session;
    const { record } = this;
    return taskGroup(assignment, (controller) => {
      const read = (route: "source" | 0, stream: string, unpack: StreamLogSetup["unpack"]): Promise<void> => {
        const log = new StreamLog({ streams, stream, unpack, report });
        const ref = session.checkpointOf(record, route);
        const owned = { log, head: () => log.head(), ref, partition: undefined, open: this.#checkpoints };
        const stored = { pageStore: session.pageStore, roster: keys.roster(record.name) };
        return consumeOwned(
          { ...this.claimSetup(controller), ...owned, assignment: controller, ...(route === "source" && { stored }) },
          consume,
        );
      };
      return [
        read("source", record.external, (entries) => this.#unpack(entries)),
        read(0, session.streamOf("replays", record), (entries) => Promise.all(entries.map((e) => packer.unpack(e)))),
      ];
    });
  }

  protected async settledReplays(): Promise<number> {
    return floorOf(await readCheckpoint(this.setup.session.checkpointOf(this.record, 0)));
  }

  async #unpack(entries: readonly FeedEntry[]): Promise<(Delivery | undefined)[]> {
    const events = await withBodies(this.setup.session.streams, this.record.external, entries);
    await this.checkBindings(events);
    return events.map((event) => event && deliveryOf(event));
  }
}
