import { type LanebusError, unknownGroup } from "../../errors.ts";
import type { LogDriver } from "../../port/driver.ts";
import type { Outgoing } from "../../port/transport.ts";
import type { GroupRecord } from "./groups/definition.ts";
import type { Registry } from "./groups/registry.ts";

/** How long a group that was seen to exist is trusted to, so that a stream of sends does not look it up each time. */
const TRUST_TIME = 1000;

/** A driver takes any address, so this sees to it that an addressed event has a group to read it. */
export class Addressees {
  readonly #driver: LogDriver;
  readonly #registry: Registry;
  readonly #seen = new Map<string, { record: GroupRecord; at: number }>();

  constructor(driver: LogDriver, registry: Registry) {
    this.#driver = driver;
    this.#registry = registry;
  }

  forget(group: string): void {
    this.#seen.delete(group);
  }

  async append(batch: readonly Outgoing[]): Promise<(LanebusError | undefined)[]> {
    const records = new Map<string | undefined, GroupRecord | undefined>();
    for (const { to } of batch) if (to !== undefined && !records.has(to)) records.set(to, await this.#find(to));
    const isKnown = ({ to }: Outgoing): boolean => to === undefined || records.get(to) !== undefined;
    // An external group reads no partitions.
    const reroute = (event: Outgoing): Outgoing =>
      records.get(event.to)?.external === undefined ? event : { ...event, partition: undefined };
    const accepted = batch.filter(isKnown).map(reroute);
    const results = accepted.length === 0 ? [] : await this.#driver.append(accepted);
    let next = 0;
    return batch.map((event) => (isKnown(event) ? results[next++] : unknownGroup(event.to as string)));
  }

  async #find(group: string): Promise<GroupRecord | undefined> {
    const at = performance.now();
    const seen = this.#seen.get(group);
    if (seen && at - seen.at < TRUST_TIME) return seen.record;
    const record = (await this.#registry.find(group))?.record;
    if (record) this.#seen.set(group, { record, at });
    else this.#seen.delete(group);
    return record;
  }
}
