import { LanebusError } from "../errors.ts";
import { messageOf, redact } from "../support/describe.ts";

/** A fault that may pass, so that the same call may work later. */
export function unavailable(what: string, cause?: unknown): LanebusError {
  return new LanebusError("UNAVAILABLE", `${what}. Check that the broker is running and reachable.`, { cause });
}

/** Leaves a `LanebusError` as it is, and takes anything else for a fault that may pass. */
export function asBrokerError(error: unknown): LanebusError {
  if (error instanceof LanebusError) return error;
  return unavailable(`The broker did not answer: ${redact(messageOf(error))}`, error);
}

/** Whatever is wrong may be put right, so the calls that run into it, publishes among them, go on waiting. */
export function asOutage(cause: LanebusError): LanebusError {
  return cause.code === "UNAVAILABLE" ? cause : new LanebusError("UNAVAILABLE", cause.message, { cause });
}

export function unsupported(transport: string, what: string, remedy: string): LanebusError {
  return new LanebusError("UNSUPPORTED", `The ${transport} transport does not support ${what}. ${remedy}`);
}

export function unknownNamespace(namespace: string): LanebusError {
  return new LanebusError(
    "UNKNOWN_NAMESPACE",
    `There is no namespace "${namespace}" on this broker. Check the name and the URL, or start a bus that creates it.`,
  );
}

export function partitionsConflict(namespace: string, stored: number, wanted: number): LanebusError {
  return new LanebusError(
    "CONFLICT",
    `Namespace "${namespace}" has partitions: ${stored}, but this bus asks for ${wanted}. A change would move keys and break their order. Leave the option out, or use a new namespace.`,
  );
}

export function checkFormat(namespace: string, stored: number, known: number): void {
  if (stored <= known) return;
  throw new LanebusError(
    "NEWER_FORMAT",
    `Namespace "${namespace}" is stored in format ${stored}, and this lanebus knows formats up to ${known}. Upgrade lanebus.`,
  );
}

/** Other services may rely on a shared setting, so merely connecting never lowers it. */
export function notLowered(owner: string, option: string, kept: number, wish: number, remedy: string): LanebusError {
  return new LanebusError(
    "CONFLICT",
    `${owner} keeps ${option}: ${kept}, though this bus asks for ${wish}, since connecting never lowers it. Match or remove the option. To lower it for every service, ${remedy}.`,
  );
}

export function groupDeleted(group: string): LanebusError {
  return new LanebusError(
    "RESOURCE_LOST",
    `Group "${group}" was deleted, so this instance no longer consumes it. Restart the instance to create the group again.`,
  );
}

export function groupReset(group: string): LanebusError {
  return new LanebusError(
    "OWNERSHIP_LOST",
    `Group "${group}" is being reset. It goes on once the running handlers of all its instances have ended.`,
  );
}

export function journalLost(): LanebusError {
  return new LanebusError(
    "RESOURCE_LOST",
    "A route's list of parked and stuck keys is gone from the broker, and with it the events that waited behind them. Those keys go on. Find out what deleted it.",
  );
}
