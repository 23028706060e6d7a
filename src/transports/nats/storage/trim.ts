import type { TrimPolicy } from "../../../port/driver.ts";
import { sequenceAt } from "../consume/ephemeral.ts";
import { boundsOf, firstAfter, type Streams } from "./streams.ts";

/** All routes share one stream, so it is cut below the first message that any group, or the retention, still needs. */
export async function trimEvents(streams: Streams, policy: TrimPolicy): Promise<void> {
  const { session, names } = streams;
  const stream = names.stream("events");
  const info = await streams.info("events");
  const { base, first, last } = boundsOf(info);
  if (info.state.messages === 0 || Date.parse(info.state.first_ts) > policy.olderThan) return;

  const needed = await Promise.all(
    policy.floors.map((floor, route) => streams.get("events", firstAfter(floor, base, names.routeFilter(route)))),
  );
  const lastOld = await sequenceAt(session, stream, policy.olderThan);
  const keepFrom = Math.min(last + 1, lastOld + 1, ...needed.map((message) => message?.seq ?? Infinity));
  // A purge to sequence 0 or 1 empties the stream, and a filtered one makes other consumers skip messages.
  if (keepFrom > Math.max(first, 1)) await session.call(() => session.jsm.streams.purge(stream, { seq: keepFrom }));
}
