import { JetStreamApiError } from "@nats-io/jetstream";
import { AuthorizationError, PermissionViolationError } from "@nats-io/transport-node";
import { LanebusError } from "../../../errors.ts";
import { messageOf, redact } from "../../../support/describe.ts";

/** JetStream's `err_code`s. */
export const ApiCode = {
  accountResourcesExceeded: 10002,
  noSuitablePeers: 10005,
  consumerNotFound: 10014,
  insufficientResources: 10023,
  noMessage: 10037,
  notEnabledForAccount: 10039,
  sequenceNotFound: 10043,
  storageExceeded: 10047,
  messageExceedsMaximum: 10054,
  deleteFailed: 10057,
  streamNameInUse: 10058,
  streamNotFound: 10059,
  subjectsOverlap: 10065,
  wrongLastSequence: 10071,
  notClustered: 10074,
  storeFailed: 10077,
  wrongLastSequenceInFlight: 10164,
} as const;

const FULL: readonly number[] = [
  ApiCode.accountResourcesExceeded,
  ApiCode.insufficientResources,
  ApiCode.storageExceeded,
];

const FULL_REMEDY = "Let the groups catch up, lower the retention, or give it more room.";

function* causesOf(error: unknown): Generator<Error> {
  for (let cause = error; cause instanceof Error; cause = cause.cause) yield cause;
}

export function hasApiCode(error: unknown, ...codes: number[]): boolean {
  return [...causesOf(error)].some((cause) => cause instanceof JetStreamApiError && codes.includes(cause.code));
}

/** The server or the account, as against one stream. */
export function isOutOfStorage(error: unknown): boolean {
  return hasApiCode(error, ...FULL);
}

/** For `catch`: turns the given refusals into undefined. */
export function tolerate(...codes: number[]): (error: unknown) => undefined {
  return (error) => {
    if (!hasApiCode(error, ...codes)) throw error;
  };
}

/** A server that has JetStream off answers like one whose stream is out of reach. */
export function noJetStream(what: string, cause?: unknown): LanebusError {
  return new LanebusError("UNAVAILABLE", `${what}. Check that the server is running, with JetStream on.`, { cause });
}

export function translate(error: unknown): LanebusError {
  if (error instanceof LanebusError) return error;
  const options = { cause: error };
  for (const cause of causesOf(error)) {
    const said = `NATS answered "${cause.message}"`;
    if (cause instanceof AuthorizationError || cause instanceof PermissionViolationError) {
      return new LanebusError("ACCESS_DENIED", `${said}. Check the credentials and their permissions.`, options);
    }
    if (!(cause instanceof JetStreamApiError)) continue;
    if (FULL.includes(cause.code) || (cause.code === ApiCode.storeFailed && /maximum/.test(cause.message))) {
      return new LanebusError("BROKER_FULL", `The broker is full: ${said}. ${FULL_REMEDY}`, options);
    }
    // See `Reserve`.
    if (cause.code === ApiCode.messageExceedsMaximum) {
      const why = "which lanebus sets to 1 while the server or account is out of storage";
      return new LanebusError(
        "BROKER_FULL",
        `${said}. That is the stream's max_msg_size, ${why}. ${FULL_REMEDY}`,
        options,
      );
    }
    if (cause.code === ApiCode.noSuitablePeers) {
      return new LanebusError("UNAVAILABLE", `${said}. Start more servers, or lower "replicas".`, options);
    }
    // A duplicate that is still being replicated is 409, and passes.
    if (
      (cause.status === 400 || cause.status === 500 || cause.code === ApiCode.notEnabledForAccount) &&
      cause.code !== ApiCode.storeFailed
    ) {
      return new LanebusError("BROKER_REFUSED", `${said}. Check the server's configuration and limits.`, options);
    }
  }
  return noJetStream(`NATS could not be used: ${redact(messageOf(error))}`, error);
}
