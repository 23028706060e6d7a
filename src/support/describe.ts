import { inspect } from "node:util";

const PASSWORD_PARAMETER = /(password=)[^\s&'"]+/gi;
/** What could steer a terminal, forge a line, or make one read backwards. */
const UNSAFE = /[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu;

/** Hides the credentials of any URL or connection string in `text`. */
export function redact(text: string): string {
  return text.replace(/:\/\/\S*/g, hideCredentials).replace(PASSWORD_PARAMETER, "$1***");
}

/** As `redact`, but it spares `file:///` URLs, whose "@" belongs to a package's scope. */
export function redactStack(stack: string): string {
  return stack.replace(/(?<!file(?=:\/\/\/)):\/\/\S*/g, hideCredentials).replace(PASSWORD_PARAMETER, "$1***");
}

/** A second step, since one pattern would take quadratic time on a long text full of URLs. */
function hideCredentials(afterScheme: string): string {
  return afterScheme.replace(/^.*@/, "://***@");
}

/** Names a value for an error message. Objects are never opened: they may hold a password. */
export function describe(value: unknown): string {
  if (typeof value === "string") return JSON.stringify(redact(value).slice(0, 200));
  if (typeof value === "function") return "a function";
  if (Array.isArray(value)) return "an array";
  return typeof value === "object" && value !== null ? "an object" : String(value);
}

/** The message of anything that can be thrown. */
export function messageOf(thrown: unknown): string {
  if (typeof thrown === "string") return thrown;
  if (thrown instanceof AggregateError && !thrown.message) return thrown.errors.map(messageOf).join("; ");
  return thrown instanceof Error ? String(thrown.message) : inspect(thrown, { depth: 1, breakLength: Infinity });
}

/** Makes users' text safe for a log or a terminal. The escapes are JSON's, so JSON text keeps its meaning. */
export function printable(text: string): string {
  return text.replace(UNSAFE, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);
}
