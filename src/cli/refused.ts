import type { RefusedEvent } from "../index.ts";
import { type GlobalOptions, withStore } from "./connect.ts";
import { eventAsJson } from "./event.ts";
import { checkAllFound, Failure } from "./failure.ts";
import { type ListingOptions, printListing } from "./listing.ts";
import { confirm, printResult } from "./terminal.ts";
import { counted, shortKey, toSeconds } from "./text.ts";

function rowOf({ id, refusedAt, event, group = "-", error }: RefusedEvent): string[] {
  return [id, toSeconds(refusedAt), event.type, shortKey(event.key), group, error.message];
}

export function list(options: ListingOptions): Promise<void> {
  return withStore(options, async (bus) => {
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

function choiceOf(ids: readonly string[], { all = false }: GlobalOptions): string[] | "all" {
  if (all === ids.length > 0) throw new Failure("USAGE", "Choose the events: give either their ids or --all.");
  return all ? "all" : [...new Set(ids)];
}

export function replay(ids: readonly string[], options: GlobalOptions): Promise<void> {
  const choice = choiceOf(ids, options);
  return withStore(options, async (bus) => {
    const replayed = await bus.refused().replay(choice);
    const outcome = `Put ${counted(replayed, "refused event")} back in the outbox, for a running service to relay.`;
    await printResult(options, { replayed }, outcome);
    checkAllFound("refused event", choice, replayed);
  });
}

export function drop(ids: readonly string[], options: GlobalOptions): Promise<void> {
  const choice = choiceOf(ids, options);
  return withStore(options, async (bus) => {
    const snapshot = choice === "all" ? await bus.refused().snapshot() : undefined;
    const chosen = counted(snapshot?.count ?? choice.length, "refused event");
    await confirm(options, () => `${chosen} in namespace "${options.namespace}" will be deleted for good.`);
    const dropped = await bus.refused().drop(snapshot ?? choice);
    await printResult(options, { dropped }, `Dropped ${counted(dropped, "refused event")}.`);
    checkAllFound("refused event", choice, dropped);
  });
}
