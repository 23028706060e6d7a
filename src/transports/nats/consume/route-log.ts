import { LanebusError } from "../../../errors.ts";
import type { Reader, RouteLog } from "../../../port/driver.ts";
import { type Bounds, getMessage } from "../storage/streams.ts";
import { fromStored } from "./entry.ts";
import { readInOrder, type StreamView, startingAfter } from "./ephemeral.ts";

interface WholeLog extends RouteLog {
  /** As `open`, for a caller that has `boundsPast`. */
  openWithin(after: number, bounds: Bounds, stop: AbortSignal): Promise<Reader>;
}

/** The stream's bounds, for a reader that is to start past `after`. */
export async function boundsPast(view: StreamView, after: number): Promise<Bounds> {
  const bounds = await view.bounds();
  if (after <= bounds.base + bounds.last) return bounds;
  const message = `Stream ${view.stream} ends before a group's checkpoint, as after a restore from an older backup, so its next events would be skipped. Delete the group and create it again.`;
  throw new LanebusError("CONFLICT", message);
}

/** `onBacklog` is told the sequence after which a reader with a backlog starts, and the stream's last. */
export function routeLog(view: StreamView, onBacklog?: (start: number, last: number) => void): WholeLog {
  const { session, stream, filter, entry } = view;
  const openWithin: WholeLog["openWithin"] = async (after, bounds, stop) => {
    const config = { filter_subject: filter, ...startingAfter(after, bounds) };
    const reader = await readInOrder(view, config, stop, (message, stamp) => entry(message, stamp, bounds.base));
    if (reader.pending > 1) onBacklog?.(after - bounds.base, bounds.last);
    return reader;
  };
  return {
    async fetch(positions) {
      const { base } = await view.bounds();
      const wanted = positions.filter((position) => position > base);
      const found = await Promise.all(wanted.map((position) => getMessage(session, stream, { seq: position - base })));
      return found.flatMap((stored) => (stored ? entry(...fromStored(stored), base) : []));
    },
    open: async (after, stop) => openWithin(after, await boundsPast(view, after), stop),
    openWithin,
  };
}
