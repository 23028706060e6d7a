export type ErrorCode =
  // The call is wrong.
  | "INVALID_OPTION"
  | "INVALID_NAME"
  | "INVALID_DATA"
  | "INVALID_KEY"
  | "INVALID_STATE"
  | "EVENT_TOO_LARGE"
  | "UNKNOWN_NAMESPACE"
  | "UNKNOWN_GROUP"
  | "UNSUPPORTED"
  | "BUS_STOPPED"
  // The broker says no, or says nothing.
  | "CONFLICT"
  | "NEWER_FORMAT"
  | "DAMAGED_RECORD"
  | "ACCESS_DENIED"
  | "UNAVAILABLE"
  | "BROKER_FULL"
  | "BROKER_REFUSED"
  | "PUBLISH_TIMEOUT"
  | "PUBLISH_OVERFLOW"
  | "RESOURCE_LOST"
  | "OWNERSHIP_LOST"
  // An event could not be handled.
  | "HANDLER_FAILED"
  | "HANDLER_TIMEOUT"
  | "ACK_TIMEOUT"
  | "HOOK_FAILED"
  | "EXPIRED"
  | "UNREADABLE"
  | "VERSION_GAP"
  | "NO_HANDLER"
  | "CRASHED"
  | "LATE_REPLAY"
  // Thrown by handlers.
  | "PERMANENT"
  | "RETRYABLE";

const BRAND = Symbol.for("lanebus.error");

/** A package of shared events may bring its own copy of lanebus, whose errors must count as ours. */
function isFromAnyCopy(value: unknown): value is LanebusError {
  if (typeof value !== "object" || value === null || !("code" in value)) return false;
  // A minifier changes the names of classes, and not every copy has the brand.
  return BRAND in value || descendsFromLanebusError(value);
}

function descendsFromLanebusError(value: object | null): boolean {
  return (
    value !== null &&
    (value.constructor?.name === "LanebusError" || descendsFromLanebusError(Object.getPrototypeOf(value)))
  );
}

/** Every error that lanebus raises or reports. Branch on `code`; the message says what happened and what to do. */
export class LanebusError extends Error {
  override name = "LanebusError";
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
    Object.defineProperty(this, BRAND, {});
  }

  // biome-ignore-start lint/complexity/noThisInStatic: it is the class on the right of `instanceof`
  static override [Symbol.hasInstance](value: unknown): boolean {
    if (this === LanebusError) return isFromAnyCopy(value);
    if (this === PermanentError) return hasCode(value, "PERMANENT");
    if (this === RetryableError) return hasCode(value, "RETRYABLE");
    return Function.prototype[Symbol.hasInstance].call(this, value);
  }
  // biome-ignore-end lint/complexity/noThisInStatic: as above
}

/** Throw this from a handler to give up on the event at once. */
export class PermanentError extends LanebusError {
  override name = "PermanentError";

  constructor(message: string, options?: ErrorOptions) {
    super("PERMANENT", message, options);
  }
}

/** Throw this from a handler to retry whatever `retry.when` says, after `delay` ms if given, while attempts last. */
export class RetryableError extends LanebusError {
  override name = "RetryableError";
  readonly delay: number | undefined;

  constructor(message: string, options?: ErrorOptions & { delay?: number }) {
    super("RETRYABLE", message, options);
    this.delay = options?.delay;
  }
}

export function hasCode(error: unknown, code: ErrorCode): error is LanebusError {
  return isFromAnyCopy(error) && error.code === code;
}

export function busStopped(): LanebusError {
  return new LanebusError("BUS_STOPPED", "The bus was stopped. Create a new one to go on.");
}

export function unknownGroup(name: string): LanebusError {
  return new LanebusError(
    "UNKNOWN_GROUP",
    `There is no group "${name}" in this namespace. Check the name, or call setup() on a bus that defines it.`,
  );
}
