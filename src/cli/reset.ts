import type { ResetOptions, ResetSummary } from "../index.ts";
import { findGroup, type GlobalOptions, withBus } from "./connect.ts";
import { Failure } from "./failure.ts";
import { confirm, printResult } from "./terminal.ts";
import { counted, parkedKeys, parseAge } from "./text.ts";

interface Options extends GlobalOptions {
  from: string;
  dryRun?: boolean;
}

/** A time without a zone would mean one thing on a laptop and another on a server. */
const TIME = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(?:Z|UTC|([+-]\d\d)(?::?(\d\d))?))?$/i;

function pointOf(text: string, now: number): ResetOptions["from"] {
  if (text === "beginning" || text === "now") return text;
  const [, day, time = "00:00", zoneHours = "+00", zoneMinutes = "00"] = TIME.exec(text) ?? [];
  // `Date` takes 30 February for a day in March.
  const isReal = day !== undefined && new Date(day).toJSON()?.startsWith(day);
  const date = new Date(isReal ? `${day}T${time}${zoneHours}:${zoneMinutes}` : now - (parseAge(text) ?? Number.NaN));
  if (!Number.isNaN(date.getTime())) return date;
  throw new Failure(
    "USAGE",
    `--from takes beginning, now, an age such as 2h, or a time with its zone such as 2026-03-01T12:00Z; not "${text}".`,
  );
}

function effectOf({ repeat, skip, parked, dead }: ResetSummary, from: ResetOptions["from"]): string {
  const behind = from === "now" ? "" : " Those come again only if the history from there holds them.";
  return [
    `${counted(repeat, "event")} to repeat and ${counted(skip, "unhandled event")} to skip.`,
    parked.keys > 0 && `It frees ${parkedKeys(parked)}.${parked.events > 0 ? behind : ""}`,
    dead > 0 && `It keeps ${counted(dead, "dead letter")}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

export function reset(group: string, options: Options): Promise<void> {
  const given = pointOf(options.from, Date.now());
  return withBus(options, async (bus) => {
    // Events are stamped by the broker's clock, so an age counts back from that.
    const isAge = parseAge(options.from) !== undefined;
    const from = isAge ? pointOf(options.from, Date.parse((await findGroup(bus, group)).at)) : given;
    const point = from === "beginning" ? "the beginning" : from === "now" ? from : from.toISOString();
    const subject = `group "${group}" in namespace "${options.namespace}" to ${point}`;
    const preview = (summary: ResetSummary): string => `A reset of ${subject} has ${effectOf(summary, from)}`;
    const { dryRun = false } = options;
    if (!dryRun) await confirm(options, () => bus.resetGroup(group, { from, dryRun: true }).then(preview));
    const summary = await bus.resetGroup(group, { from, dryRun });
    const text = dryRun ? preview(summary) : `Reset ${subject}, with ${effectOf(summary, from)}`;
    await printResult(options, { group, from, reset: !dryRun, ...summary }, text);
  });
}
