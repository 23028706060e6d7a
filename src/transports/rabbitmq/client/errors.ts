import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import { messageOf, redact } from "../../../support/describe.ts";
import { endsWithin } from "../../../support/time.ts";
import {
  ACK_TIMED_OUT,
  CHANNEL_LIMIT,
  CONSUMER_LIMIT,
  LOGIN_REFUSED,
  REPLY_TEXT,
  UNACKED_LIMIT,
  VHOST_REFUSED,
} from "./internals.ts";

/** AMQP's reply codes. */
export const Reply = { accessRefused: 403, notFound: 404, locked: 405, preconditionFailed: 406 } as const;

export function hasReply(error: unknown, ...codes: number[]): boolean {
  const { code } = ((error instanceof LanebusError ? error.cause : error) ?? {}) as { code?: unknown };
  return codes.includes(code as number);
}

export function resourceLost(what: string): LanebusError {
  return new LanebusError("RESOURCE_LOST", `${what}. It is declared again, empty. Find out what deleted it.`);
}

/** For work that a publish waits for. */
export async function inTime(work: Promise<unknown>, fault: () => LanebusError): Promise<void> {
  if (!(await endsWithin(5000, work))) throw fault();
  await work;
}

export function translate(cause: unknown): LanebusError {
  if (cause instanceof LanebusError) return cause;
  const text = redact(messageOf(cause));
  const said = `RabbitMQ answered "${REPLY_TEXT.exec(text)?.[1] ?? text}"`;
  if (hasReply(cause, Reply.accessRefused)) {
    return new LanebusError("ACCESS_DENIED", `${said}. Give the user every permission on ^lanebus/.`, { cause });
  }
  if (hasReply(cause, Reply.notFound)) return new LanebusError("UNAVAILABLE", `${said}.`, { cause });
  if (!hasReply(cause, Reply.preconditionFailed)) return unavailable(`RabbitMQ could not be used: ${text}`, cause);
  if (ACK_TIMED_OUT.test(text)) {
    const message = `A delivery outlasted the broker's consumer_timeout, so the events in hand will be delivered again. Raise that setting, or pass its value as rabbitmq({ consumerTimeout }). ${said}.`;
    return new LanebusError("OWNERSHIP_LOST", message, { cause });
  }
  return new LanebusError("BROKER_REFUSED", `${said}. Check the broker's configuration and limits.`, { cause });
}

const REMEDIES: readonly [RegExp, string][] = [
  [
    CHANNEL_LIMIT,
    "An ordered group takes a channel for each partition, and two more for each instance. Raise channel_max_per_node or the user's max-channels, or use fewer groups or partitions.",
  ],
  [CONSUMER_LIMIT, "Raise consumer_max_per_channel to 10 or more."],
  [UNACKED_LIMIT, "Pass that limit as rabbitmq({ maxUnacked }), in a new namespace."],
];

/** For the cause of a connection's close. Undefined unless that was one of the broker's limits. */
export function limitOf(cause: Error | undefined): LanebusError | undefined {
  const said = REPLY_TEXT.exec(redact(messageOf(cause)))?.[1] ?? "";
  const remedy = REMEDIES.find(([pattern]) => pattern.test(said))?.[1];
  if (!remedy) return undefined;
  return new LanebusError("BROKER_REFUSED", `RabbitMQ closed the connection at a limit: "${said}". ${remedy}`, {
    cause,
  });
}

export function translateDialling(cause: unknown, node: string): LanebusError {
  const text = redact(messageOf(cause));
  if (LOGIN_REFUSED.test(text)) {
    const message = `RabbitMQ at ${node} refused the login. Check the user and the password: ${text}`;
    return new LanebusError("ACCESS_DENIED", message, { cause });
  }
  if (VHOST_REFUSED.test(text)) {
    const message = `RabbitMQ at ${node} refused the vhost. Check that it exists, that the user has permissions on it, and that it has room for another connection.`;
    return new LanebusError("ACCESS_DENIED", message, { cause });
  }
  const message = `Could not connect to RabbitMQ at ${node}: ${text}. Check the address, the TLS settings, and that the broker is running.`;
  return new LanebusError("UNAVAILABLE", message, { cause });
}
