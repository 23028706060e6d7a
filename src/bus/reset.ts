import { types } from "node:util";
import { freedNote, parkTokenOf } from "../consume/settle/dead-letter.ts";
import { unknownGroup } from "../errors.ts";
import { unsupported } from "../port/errors.ts";
import type { Connection, GroupStats, ResetCounts, ResetPoint, Snapshot, StoredLetter } from "../port/transport.ts";
import { describe } from "../support/describe.ts";
import { aBoolean, checkOptions, checkValue, invalidOption, type Rule, rule } from "../support/options.ts";
import type { BrokerClient } from "./broker-client.ts";

export interface ResetOptions {
  /** All that is retained, only what is published from now on, or what has been since a time by the broker's clock. */
  from: "beginning" | "now" | Date;
  /** Counts, and changes nothing. */
  dryRun?: boolean;
}

/** As counted just before the reset. Its `parked` keys go on, and its `dead` letters stay. */
export interface ResetSummary extends ResetCounts, Pick<GroupStats, "parked" | "dead"> {}

/** The caller's clock may be this far ahead of the broker's. */
const CLOCK_TOLERANCE = 60_000;

/** A test runner's sandbox has a `Date` of its own, so `instanceof` would not do. */
const aPoint: Rule = rule(
  `"beginning", "now" or a valid Date`,
  (value) => value === "beginning" || value === "now" || (types.isDate(value) && !Number.isNaN(value.getTime())),
);

function pointOf(from: ResetOptions["from"], connection: Connection): ResetPoint {
  if (typeof from === "string") return from;
  if (from.getTime() <= connection.now() + CLOCK_TOLERANCE) return Math.max(0, from.getTime());
  throw invalidOption(`A group cannot be reset to ${describe(from.toISOString())}, which is in the future.`);
}

export async function resetGroup(broker: BrokerClient, group: string, options: ResetOptions): Promise<ResetSummary> {
  checkOptions("resetGroup()", options, { from: aPoint, dryRun: aBoolean });
  const { from, dryRun } = options;
  checkValue(`"from" of resetGroup()`, from, aPoint);
  return broker.use(async (connection) => {
    const plan = await connection.planReset?.(group, pointOf(from, connection));
    if (!plan) throw unsupported(broker.transport.name, "resetGroup()", "Delete the group, and create it again.");
    const stats = (await connection.stats()).find(({ name }) => name === group);
    if (!stats) throw unknownGroup(group);
    const summary = { repeat: plan.repeat, skip: plan.skip, parked: stats.parked, dead: stats.dead };
    if (dryRun) return summary;
    const letters = connection.deadLetters(group);
    let before: Snapshot | undefined;
    // A handler can fail while its instance stops, and a letter that comes after the reset does park its key.
    await plan.run(async () => {
      before = await letters.snapshot({});
    });
    const only = (letter: StoredLetter): boolean => parkTokenOf(letter) !== undefined;
    const free = async (page: StoredLetter[]): Promise<void> => {
      for (const letter of page) await letters.add(letter.body, freedNote(letter, from !== "now"));
    };
    if (before?.count) await letters.take({ asOf: before.asOf, only }, free);
    return summary;
  });
}
