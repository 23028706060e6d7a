import { setTimeout as sleep } from "node:timers/promises";
import { type Bus, createBus, type ErrorCode, PermanentError, type Transport } from "lanebus";
import { type GroupName, type Ticket, TicketCreated, TicketUpdated } from "./events.ts";

const FAILURE_RATE = 0.1;

export type Report =
  { kind: "began" | "failed" | "saved"; ticket: Ticket } | { kind: "fault"; code: ErrorCode; message: string };

/** Stands in for the service's database: it resolves once the report is on record, to false if it is refused. */
export type Reporter = (report: Report) => Promise<boolean>;

/** One copy of a service. It has no locks and no version checks, so any order in its writes is the bus's doing. */
export function createService(transport: Transport, namespace: string, group: GroupName, report: Reporter): Bus {
  const bus = createBus({
    transport,
    namespace,
    service: group,
    hooks: { onError: ({ code, message }) => code === "HANDLER_FAILED" || report({ kind: "fault", code, message }) },
  });

  async function savePrice(ticket: Ticket): Promise<void> {
    if (!(await report({ kind: "began", ticket }))) throw new PermanentError("its row is damaged");
    await sleep(10 + Math.random() * 80);
    const fails = Math.random() < FAILURE_RATE;
    await report({ kind: fails ? "failed" : "saved", ticket });
    if (fails) throw new Error("a random failure");
  }

  bus.group(group).on(TicketCreated, savePrice).on(TicketUpdated, savePrice);
  return bus;
}
