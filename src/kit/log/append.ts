import { type LanebusError, unknownGroup } from "../../errors.ts";
import type { LogDriver } from "../../port/driver.ts";
import { unsupported } from "../../port/errors.ts";
import type { Connection, Outgoing } from "../../port/transport.ts";
import { sleep } from "../../support/time.ts";
import type { GroupRecord } from "./groups/definition.ts";
import type { Registry } from "./groups/registry.ts";

/** How long a group that was seen to exist is trusted to, so that a stream of sends does not look it up each time. */
const TRUST_TIME = 1000;
/** With no `Delays`, an event that the engine sends back waits here if it is this brief. The original is still unacked. */
const LONGEST_PAUSE = 1000;

/** A log takes any address, so this refuses an event that no group would read, and a delay that would be ignored. */
export function checkedAppend(
  name: string,
  driver: LogDriver,
  registry: Registry,
): Pick<Connection, "append"> & { forget(group: string): void } {
  const seen = new Map<string, { record: GroupRecord; at: number }>();
  const find = async (group: string): Promise<GroupRecord | undefined> => {
    const at = performance.now();
    const known = seen.get(group);
    if (known && at - known.at < TRUST_TIME) return known.record;
    const record = (await registry.find(group))?.record;
    if (record) seen.set(group, { record, at });
    else seen.delete(group);
    return record;
  };
  const cannotDelay = ({ delay }: Outgoing): boolean => delay !== undefined && !driver.forwardDelayed;

  const waitOut = async (event: Outgoing): Promise<Outgoing> => {
    if (!cannotDelay(event) || event.note === undefined || Number(event.delay) > LONGEST_PAUSE) return event;
    await sleep(Number(event.delay));
    return { ...event, delay: undefined };
  };

  const check = async (events: readonly Outgoing[]): Promise<(LanebusError | undefined)[]> => {
    const batch = events.some(cannotDelay) ? await Promise.all(events.map(waitOut)) : events;
    const records = new Map<string | undefined, GroupRecord | undefined>();
    for (const { to } of batch) if (to !== undefined && !records.has(to)) records.set(to, await find(to));
    const refusals = batch.map((event) => {
      if (event.to !== undefined && !records.get(event.to)) return unknownGroup(event.to);
      return cannotDelay(event) ? unsupported(name, "delays", "Leave the delay out.") : undefined;
    });
    // An external group reads no partitions.
    const reroute = (event: Outgoing): Outgoing =>
      records.get(event.to)?.external === undefined ? event : { ...event, partition: undefined };
    const accepted = batch.filter((_, index) => !refusals[index]).map(reroute);
    const results = accepted.length === 0 ? [] : await driver.append(accepted);
    let next = 0;
    return refusals.map((refusal) => refusal ?? results[next++]);
  };
  const needsCheck = (event: Outgoing): boolean => event.to !== undefined || cannotDelay(event);
  return {
    append: (batch) => (batch.some(needsCheck) ? check(batch) : driver.append(batch)),
    forget: (group) => seen.delete(group),
  };
}
