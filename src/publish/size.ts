import { LanebusError } from "../errors.ts";
import type { Body } from "../port/transport.ts";

export function findOversize(type: string, body: Body, limit: number, limitName: string): LanebusError | undefined {
  // No UTF-16 unit takes more than three bytes, so most events need no counting.
  if (body.length * 3 <= limit) return undefined;
  const size = Buffer.byteLength(body);
  if (size <= limit) return undefined;
  return new LanebusError(
    "EVENT_TOO_LARGE",
    `An event of "${type}" is ${size} bytes with its envelope; ${limitName} is ${limit}. Store the bulk elsewhere and send a reference.`,
  );
}
