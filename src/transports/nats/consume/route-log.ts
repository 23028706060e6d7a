import { LanebusError } from "../../../errors.ts";
import type { RouteLog } from "../../../port/driver.ts";
import { getMessage } from "../storage/streams.ts";
import { fromStored } from "./entry.ts";
import { readInOrder, type StreamView, startingAfter } from "./ephemeral.ts";

/** `onBacklog` is told the sequence after which a reader with a backlog starts, and the stream's last. */
export function routeLog(view: StreamView, onBacklog?: (start: number, last: number) => void): RouteLog {
  const { session, stream, filter, entry } = view;
  return {
    async fetch(positions) {
      const { base } = await view.bounds();
      const wanted = positions.filter((position) => position > base);
      const found = await Promise.all(wanted.map((position) => getMessage(session, stream, { seq: position - base })));
      return found.flatMap((stored) => (stored ? entry(...fromStored(stored), base) : []));
    },
    async open(after, stop) {
      const bounds = await view.bounds();
      if (after > bounds.base + bounds.last) {
        const message = `Stream ${stream} ends before a group's checkpoint, as after a restore from an older backup, so its next events would be skipped. Delete the group and create it again.`;
        throw new LanebusError("CONFLICT", message);
      }
      const config = { filter_subject: filter, ...startingAfter(after, bounds) };
      const reader = await readInOrder(view, config, stop, (message, stamp) => entry(message, stamp, bounds.base));
      if (reader.pending > 1) onBacklog?.(after - bounds.base, bounds.last);
      return reader;
    },
  };
}
