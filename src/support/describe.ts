import { inspect } from "node:util";
import { escapeUnit } from "./text.ts";

const PASSWORD_PARAMETER = /(password=)(?:'[^']*'|"[^"]*"|[^\s&'"]+)/gi;
/** A URL ends at a space, at the next URL, or at a quote that closes it. */
const AFTER_SCHEME = /(?<=([a-z+]{0,16}):\/\/)(?:(?!:\/\/|"[,>\]}])\S)+/gi;
/** People leave "/", "?" and "#" unescaped in the passwords of these. */
const CONNECTION_SCHEME = /^(?:postgres|amqp|nats|tls|redis|mysql|mongodb|esdb)/i;
/** With these, a user name that has no password is a token. */
const TOKEN_SCHEME = /^(?:nats|tls|https?|wss?)$/i;
/** What could steer a terminal, forge a line, or make one read backwards. */
const UNSAFE = /[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu;
const MAX_CAUSES = 3;

/** Hides the password of any URL or connection string in `text`. */
export function redact(text: string): string {
  const plain = text.includes("://") ? text.replace(AFTER_SCHEME, hidePassword) : text;
  return plain.replace(PASSWORD_PARAMETER, "$1***");
}

function hidePassword(rest: string, scheme: string): string {
  const [authority = ""] = rest.split(/[/?#]/, 1);
  const isWellFormed = URL.canParse(`http://${authority}`);
  // Where the authority makes no sense, the password has cut it short, and what looks like a query may be part of it.
  const [loose = ""] = isWellFormed ? rest.split(/\?[\w.-]+=/, 1) : [rest];
  const end = (isWellFormed && !CONNECTION_SCHEME.test(scheme) ? authority : loose).lastIndexOf("@");
  const colon = authority.indexOf(":");
  if (colon >= 0 && colon < end) return `${rest.slice(0, colon)}:***${rest.slice(end)}`;
  return TOKEN_SCHEME.test(scheme) && /^[\w.~%+=@-]+$/.test(rest.slice(0, Math.max(0, end)))
    ? `***${rest.slice(end)}`
    : rest;
}

/** Names a value for an error message. Objects are never opened: they may hold a password. */
export function describe(value: unknown): string {
  if (typeof value === "string") return JSON.stringify(redact(value).slice(0, 200));
  if (typeof value === "function") return "a function";
  if (Array.isArray(value)) return "an array";
  return typeof value === "object" && value !== null ? "an object" : String(value);
}

/** By shape, since an error may come from another realm, or from a dead letter. */
export function isError(value: unknown): value is Error {
  return value instanceof Error || typeof (value as Error | null | undefined)?.message === "string";
}

/** The message of anything that can be thrown. */
export function messageOf(thrown: unknown): string {
  if (typeof thrown === "string") return thrown;
  // By name, since under Jest the errors of Node itself are from another realm.
  if (isError(thrown) && thrown.name === "AggregateError" && !thrown.message && "errors" in thrown) {
    return [thrown.errors].flat().map(messageOf).join("; ");
  }
  return isError(thrown) ? String(thrown.message) : inspect(thrown, { depth: 1, breakLength: Infinity });
}

/** The first few of an error's causes, outermost first. One that is no error or text may hold a password. */
export function causesOf(thrown: unknown): unknown[] {
  const chain = [thrown];
  while (chain.length <= MAX_CAUSES) {
    const cause = (chain.at(-1) as { cause?: unknown } | null | undefined)?.cause;
    if (!(isError(cause) || typeof cause === "string") || chain.includes(cause)) break;
    chain.push(cause);
  }
  return chain.slice(1);
}

/** What user code threw and why, with no password: "fetch failed: connect ECONNREFUSED 127.0.0.1:80". */
export function explain(thrown: unknown): string {
  // Ours give their cause in their own words.
  const causes = isError(thrown) && thrown.name === "LanebusError" ? [] : causesOf(thrown).map(messageOf);
  return redact(causes.reduce((text, cause) => (text.includes(cause) ? text : `${text}: ${cause}`), messageOf(thrown)));
}

/** Makes users' text safe for a log or a terminal. The escapes are JSON's, so JSON text keeps its meaning. */
export function printable(text: string): string {
  return text.replace(UNSAFE, escapeUnit);
}

/** The stack without the message, which the line above it has in a safe form. */
export function framesOf(cause: unknown): string[] {
  const frames =
    cause instanceof Error
      ? String(cause.stack)
          .replace(cause.message, "")
          .match(/^ +at .*/gm)
      : null;
  return frames ? [`\n${frames.map(printable).join("\n")}`] : [];
}
