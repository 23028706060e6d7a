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
  consumerLimit: 10026,
  streamLimit: 10027,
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
  maxBytesRequired: 10113,
  streamOffline: 10118,
  consumerOffline: 10119,
  noLimitsForReplicas: 10120,
  maxBytesTooHigh: 10122,
  wrongLastSequenceInFlight: 10164,
  tooManyRequests: 10167,
} as const;

const FULL: readonly number[] = [
  ApiCode.accountResourcesExceeded,
  ApiCode.insufficientResources,
  ApiCode.storageExceeded,
];

const FULL_REMEDY = "Let the groups catch up, lower the retention, or give it more room.";

/** Refusals that pass by themselves, whatever their status says. */
const PASSING: Readonly<Record<number, string>> = {
  [ApiCode.noSuitablePeers]: `Start more servers, or lower "replicas".`,
  [ApiCode.streamOffline]: "Start the servers that hold it.",
  [ApiCode.consumerOffline]: "Start the servers that hold it.",
  [ApiCode.tooManyRequests]: "The stream is sent more than it can store. Publish more slowly.",
};

const LIMIT_REMEDIES: Readonly<Record<number, string>> = {
  [ApiCode.consumerLimit]:
    "An ordered group takes a consumer for each partition and one more, and a broadcast group as many for each instance. Raise max_consumers of the account or the stream, or use fewer groups or partitions.",
  [ApiCode.streamLimit]: `A namespace takes four streams. Raise the account's max_streams, or set "replicas" to a number for which it has that many.`,
  [ApiCode.maxBytesRequired]: `Set "maxBytes" of nats(). The namespace's four streams then reserve twice that.`,
  [ApiCode.maxBytesTooHigh]: `Lower "maxBytes" of nats() to the account's disk_max_stream_bytes.`,
  [ApiCode.noLimitsForReplicas]: `The account must allow consumers with one replica, and streams with as many as "replicas".`,
};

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
    if (/maximum subscriptions exceeded/i.test(cause.message)) {
      const remedy =
        "A bus takes a subscription for each partition that it reads, and a few more. Raise max_subscriptions, or spread the groups over more connections.";
      return new LanebusError("BROKER_REFUSED", `${said}. ${remedy}`, options);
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
    if (PASSING[cause.code]) return new LanebusError("UNAVAILABLE", `${said}. ${PASSING[cause.code]}`, options);
    // A duplicate that is still being replicated is 409, and passes.
    if (
      (cause.status === 400 || cause.status === 500 || cause.code === ApiCode.notEnabledForAccount) &&
      cause.code !== ApiCode.storeFailed
    ) {
      const remedy = LIMIT_REMEDIES[cause.code] ?? "Check the server's configuration and limits.";
      return new LanebusError("BROKER_REFUSED", `${said}. ${remedy}`, options);
    }
  }
  return noJetStream(`NATS could not be used: ${redact(messageOf(error))}`, error);
}
