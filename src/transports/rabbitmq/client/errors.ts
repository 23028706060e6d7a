import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import { messageOf, redact } from "../../../support/describe.ts";
import { endsWithin } from "../../../support/time.ts";
import { ACK_TIMED_OUT, LOGIN_REFUSED, REPLY_TEXT, VHOST_REFUSED } from "./internals.ts";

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
