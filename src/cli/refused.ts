import type { Bus, RefusedEvent } from "../index.ts";
import { type GlobalOptions, withBus } from "./connect.ts";
import { eventAsJson } from "./event.ts";
import { Failure } from "./failure.ts";
import { type ListingOptions, printListing } from "./listing.ts";
import { confirm, printResult } from "./terminal.ts";
import { clip, counted, digits, toSeconds } from "./text.ts";

interface RefusedOptions extends GlobalOptions {
  all?: boolean;
  yes?: boolean;
}

type Choice = string[] | "all";

/** It asks the broker first, so a mistyped namespace is an error and not an empty outbox. */
async function countRefused(bus: Bus): Promise<number> {
  const { outbox } = await bus.stats();
  if (outbox) return outbox.refused;
  throw new Failure("USAGE", "Name the outbox's PostgreSQL database with --store or LANEBUS_STORE_URL.");
}

function rowOf({ id, refusedAt, event, group = "-", error }: RefusedEvent): string[] {
  return [id, toSeconds(refusedAt), event.type, clip(event.key ?? "-", 40), group, error.message];
}

export function list(options: ListingOptions): Promise<void> {
  return withBus(options, async (bus) => {
    await countRefused(bus);
    await printListing(options, {
      read: (page) => bus.refused().list(page),
      hasShortPages: true,
      head: ["ID", "REFUSED AT", "TYPE", "KEY", "SENT TO", "ERROR"],
      rowOf,
      asJson: (refused) => ({ ...refused, event: eventAsJson(refused.event) }),
      none: "No refused events.",
    });
  });
}

function choiceOf(ids: readonly string[], { all = false }: RefusedOptions): Choice {
  if (all === ids.length > 0) throw new Failure("USAGE", "Choose the events: give either their ids or --all.");
  return all ? "all" : [...new Set(ids)];
}

function checkFound(choice: Choice, count: number): void {
  const missing = choice === "all" ? 0 : choice.length - count;
  if (missing > 0) throw new Failure("NOT_FOUND", `No refused event was found for ${digits(missing)} of the ids.`);
}

export function replay(ids: readonly string[], options: RefusedOptions): Promise<void> {
  const choice = choiceOf(ids, options);
  return withBus(options, async (bus) => {
    await countRefused(bus);
    const replayed = await bus.refused().replay(choice);
    const outcome = `Put ${counted(replayed, "refused event")} back in the outbox, for a running service to relay.`;
    await printResult(options, { replayed }, outcome);
    checkFound(choice, replayed);
  });
}

export function drop(ids: readonly string[], options: RefusedOptions): Promise<void> {
  const choice = choiceOf(ids, options);
  return withBus(options, async (bus) => {
    const total = await countRefused(bus);
    const chosen = counted(choice === "all" ? total : choice.length, "refused event");
    await confirm(options, () => `${chosen} in namespace "${options.namespace}" will be deleted for good.`);
    if (choice === "all" && !options.yes && (await countRefused(bus)) > total)
      throw new Failure("FAILED", "More events have been refused since the question. Nothing was changed.");
    const dropped = await bus.refused().drop(choice);
    await printResult(options, { dropped }, `Dropped ${counted(dropped, "refused event")}.`);
    checkFound(choice, dropped);
  });
}
