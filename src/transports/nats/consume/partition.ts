import { LanebusError } from "../../../errors.ts";
import type { Entry, Reader, RouteLog } from "../../../port/driver.ts";
import { unavailable } from "../../../port/errors.ts";
import type { FetchLimit } from "../../../port/transport.ts";
import { addReader, removeReader, type Slice, startingAfter } from "../state/slice.ts";
import { getMessage } from "../storage/streams.ts";
import { fromStored, stampOf } from "./entry.ts";
import { Puller } from "./puller.ts";

/** How far behind a new reader must be, in messages of the stream, for a miscount to cost much. */
const FAR_BEHIND = 1000;
/** Marks are numbered by stretches of the stream, and the numbers come round again after a storage block's worth. */
const MARK_NUMBERS = 128;

/**
 * Reads in order through a throwaway consumer. A durable one would not do: it gives a new owner new messages ahead of
 * those that the last owner left unacked.
 */
export class NatsRouteLog implements RouteLog {
  readonly #slice: Slice;
  readonly #markSubject: ((number: number) => string) | undefined;

  /** `markSubject` gives subjects within the slice that no group reads. */
  constructor(slice: Slice, markSubject?: (number: number) => string) {
    this.#slice = slice;
    this.#markSubject = markSubject;
  }

  async fetch(positions: readonly number[]): Promise<Entry[]> {
    const { session, stream, bounds, entry } = this.#slice;
    const { base } = await bounds();
    const wanted = positions.filter((position) => position > base);
    const found = await Promise.all(wanted.map((position) => getMessage(session, stream, { seq: position - base })));
    return found.flatMap((stored) => (stored ? entry(...fromStored(stored), base) : []));
  }

  async open(after: number, stop: AbortSignal): Promise<Reader> {
    const { session, stream, filter, entry } = this.#slice;
    const bounds = await this.#slice.bounds();
    if (after > bounds.base + bounds.last) {
      const message = `Stream ${stream} ends before a group's checkpoint, as after a restore from an older backup, so its next events would be skipped. Delete the group and create it again.`;
      throw new LanebusError("CONFLICT", message);
    }
    const config = { filter_subject: filter, ...startingAfter(after, bounds) };
    const { name, num_pending: pending } = await addReader(session, stream, config);
    if (pending > 1 && bounds.base + bounds.last - after > FAR_BEHIND) this.#mark(bounds.last);
    const puller = new Puller(session, stream, name, stop);
    let delivered = 0;
    return {
      async read(limit: FetchLimit): Promise<Entry[]> {
        return (await puller.pull(limit)).map((message) => {
          const stamp = stampOf(message.reply as string);
          // Nothing is redelivered without acks, so a message lost on the way means starting over.
          if (stamp.consumerSequence !== ++delivered) throw unavailable("A message from NATS went missing");
          return entry(message, stamp, bounds.base);
        });
      },
      async close(): Promise<void> {
        await puller.close(false);
        removeReader(session, stream, name);
      },
    };
  }

  /**
   * Before 2.9.15, a reader that starts in the first half of the stream's last block makes the server count its backlog
   * again at every delivery, under the lock that publishes need. That stops once a subject lies wholly ahead of it.
   */
  #mark(last: number): void {
    const { session } = this.#slice;
    if (!this.#markSubject || !/^2\.9\.(\d|1[0-4])\b/.test(session.nc.info?.version ?? "")) return;
    session.tell(this.#markSubject(Math.floor(last / FAR_BEHIND) % MARK_NUMBERS));
  }
}
