import { LanebusError } from "../../../errors.ts";
import type { Entry, Reader, RouteLog } from "../../../port/driver.ts";
import { getMessage } from "../storage/streams.ts";
import { fromStored } from "./entry.ts";
import { readInOrder, type StreamView, startingAfter } from "./ephemeral.ts";

/** Told the sequence after which a reader starts, and the stream's last. */
type OnBacklog = (start: number, last: number) => void;

export class NatsRouteLog implements RouteLog {
  readonly #view: StreamView;
  readonly #onBacklog: OnBacklog | undefined;

  constructor(view: StreamView, onBacklog?: OnBacklog) {
    this.#view = view;
    this.#onBacklog = onBacklog;
  }

  async fetch(positions: readonly number[]): Promise<Entry[]> {
    const { session, stream, bounds, entry } = this.#view;
    const { base } = await bounds();
    const wanted = positions.filter((position) => position > base);
    const found = await Promise.all(wanted.map((position) => getMessage(session, stream, { seq: position - base })));
    return found.flatMap((stored) => (stored ? entry(...fromStored(stored), base) : []));
  }

  async open(after: number, stop: AbortSignal): Promise<Reader> {
    const { stream, filter, entry } = this.#view;
    const bounds = await this.#view.bounds();
    if (after > bounds.base + bounds.last) {
      const message = `Stream ${stream} ends before a group's checkpoint, as after a restore from an older backup, so its next events would be skipped. Delete the group and create it again.`;
      throw new LanebusError("CONFLICT", message);
    }
    const config = { filter_subject: filter, ...startingAfter(after, bounds) };
    const reader = await readInOrder(this.#view, config, stop, (message, stamp) => entry(message, stamp, bounds.base));
    if (reader.pending > 1) this.#onBacklog?.(after - bounds.base, bounds.last);
    return reader;
  }
}
