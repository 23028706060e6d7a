import type { Outgoing } from "../port/transport.ts";

/** A run costs the broker a few round trips, so fewer events go faster one at a time. */
export const SHORTEST_RUN = 16;
const LONGEST_RUN = 256;
const MAX_RUN_BYTES = 1024 * 1024;

type Candidate = Pick<Outgoing, "body" | "to"> & Partial<Pick<Outgoing, "delay">>;

/** Those of a key's next events that `Connection.appendRun` is to get, if there are enough. */
export function firstRun<Event extends Candidate>(events: Iterable<Event>): Event[] | undefined {
  const run: Event[] = [];
  let bytes = 0;
  for (const event of events) {
    if (event.to !== undefined || event.delay !== undefined) break;
    bytes += event.body.length;
    if (run.push(event) === LONGEST_RUN || bytes >= MAX_RUN_BYTES) break;
  }
  return run.length < SHORTEST_RUN ? undefined : run;
}
