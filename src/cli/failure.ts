import { CommanderError } from "commander";
import { messageOf, printable, redact } from "../support/describe.ts";
import { digits } from "./text.ts";

export const EXIT = { FAILED: 1, USAGE: 2, NOT_FOUND: 3, NO_BROKER: 4, INTERRUPTED: 130 } as const;

const EXIT_BY_CODE: Partial<Record<string, number>> = {
  USAGE: EXIT.USAGE,
  INVALID_OPTION: EXIT.USAGE,
  INVALID_NAME: EXIT.USAGE,
  INVALID_DATA: EXIT.USAGE,
  INVALID_KEY: EXIT.USAGE,
  EVENT_TOO_LARGE: EXIT.USAGE,
  NOT_FOUND: EXIT.NOT_FOUND,
  UNKNOWN_NAMESPACE: EXIT.NOT_FOUND,
  UNKNOWN_GROUP: EXIT.NOT_FOUND,
  UNAVAILABLE: EXIT.NO_BROKER,
  ACCESS_DENIED: EXIT.NO_BROKER,
  PUBLISH_TIMEOUT: EXIT.NO_BROKER,
  INTERRUPTED: EXIT.INTERRUPTED,
};

/** Ends a command. `code` is the library's, or USAGE, NOT_FOUND, DECLINED, INTERRUPTED or FAILED. */
export class Failure extends Error {
  readonly code: string;

  constructor(code: string, message: string) {
    super(message);
    this.code = code;
  }
}

export function failureOf(error: unknown): Failure {
  if (error instanceof CommanderError) {
    const message = error.message.replace(/^error: /, "").replace(/\n\((Did you mean .*)\)$/, ". $1");
    return new Failure("USAGE", `${message.replace(/(?<![.?])$/, ".")} See lanebus --help.`);
  }
  const { code } = (error ?? {}) as { code?: unknown };
  return new Failure(typeof code === "string" ? code : "FAILED", messageOf(error));
}

/** Fails if `choice` is a list of ids, and fewer than that were found. */
export function checkAllFound(noun: string, choice: unknown, found: number): void {
  const missing = Array.isArray(choice) ? choice.length - found : 0;
  if (missing > 0) throw new Failure("NOT_FOUND", `No ${noun} was found for ${digits(missing)} of the ids.`);
}

/** Gives the exit code. */
export function printFailure(error: unknown, json: boolean): number {
  const failure = failureOf(error);
  const { code } = failure;
  const message = redact(failure.message);
  process.stderr.write(`${printable(json ? JSON.stringify({ error: { code, message } }) : `lanebus: ${message}`)}\n`);
  return EXIT_BY_CODE[code] ?? EXIT.FAILED;
}
