import { LanebusError } from "../../../errors.ts";
import { sqlStateOf } from "../client/errors.ts";

const SAVED_NOTHING = "so the inbox did not commit it";

export function rolledBackAtCommit(): LanebusError {
  return new LanebusError(
    "INVALID_STATE",
    "A statement on ctx.tx failed after the handler had returned, so nothing was saved. Await each use of ctx.tx.",
  );
}

export function explainFailedCommit(cause: LanebusError): unknown {
  const misuse = (message: string): LanebusError => new LanebusError("INVALID_STATE", message, { cause });
  const state = sqlStateOf(cause);
  if (state === "25P02") {
    return misuse(
      `A statement on ctx.tx failed and the handler went on, ${SAVED_NOTHING}. Let the error through, or use a savepoint.`,
    );
  }
  if (state === "34000") {
    return misuse(
      `The handler ended ctx.tx itself, ${SAVED_NOTHING}. Leave its end to the inbox, and send no CLOSE ALL.`,
    );
  }
  // A deferred constraint is the handler's own failure, for `retry.when` to judge as the client gave it.
  return cause.code === "BROKER_REFUSED" ? cause.cause : cause;
}
