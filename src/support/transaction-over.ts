import { LanebusError } from "../errors.ts";

export function transactionOver(): LanebusError {
  return new LanebusError(
    "INVALID_STATE",
    "The handler's transaction is over. Await each use of ctx.tx in the handler.",
  );
}
