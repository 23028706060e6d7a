import { LanebusError } from "../../../errors.ts";
import { describe } from "../../../support/describe.ts";
import { invalidOption } from "../../../support/options.ts";
import type { ManagedConnection } from "../client/managed-connection.ts";
import { MAX_NAME_BYTES } from "../storage/names.ts";

export async function checkSource(connection: ManagedConnection, queue: string): Promise<void> {
  if (Buffer.byteLength(queue) > MAX_NAME_BYTES) {
    throw new LanebusError("INVALID_NAME", `external: ${describe(queue)} is too long for the name of a queue.`);
  }
  if (await connection.hasQueues([queue])) return;
  throw invalidOption(
    `external: there is no queue ${describe(queue)} in this vhost. Check the name, or declare it first.`,
  );
}

export function sourceGone(queue: string, cause: LanebusError): LanebusError {
  const message = `The external queue "${queue}" is gone from the broker. Consuming goes on once its owner declares it again.`;
  return new LanebusError("RESOURCE_LOST", message, { cause });
}
