import { type ErrorCode, LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import { messageOf, redact } from "../../../support/describe.ts";

/** By the start of the SQLSTATE; the first match counts. Any other is a refusal. */
const MEANINGS: readonly (readonly [RegExp, ErrorCode, string])[] = [
  [/^28/, "ACCESS_DENIED", "Check the user, the password and pg_hba.conf."],
  [/^42501/, "ACCESS_DENIED", "Grant the right, or have an administrator apply lanebus's migrations as SQL."],
  [/^3D000/, "BROKER_REFUSED", "Create the database, or correct its name."],
  [/^(3F000|42P01|42883)/, "RESOURCE_LOST", "Part of lanebus's schema is gone. Restore it, or drop it and restart."],
  [/^53100/, "BROKER_FULL", "Its disk is full. Let the groups catch up, lower the retention, or add room."],
  [/^25006/, "UNAVAILABLE", "Connect to the primary server, and check that the database is not read-only."],
  [/^(08|25P0[34]|40|53|55|57|58)/, "UNAVAILABLE", "Check that the server is running, and not overloaded."],
];

export const SERIALIZATION_FAILURE = "40001";

/** PgBouncer gives every error of its own this SQLSTATE, and pg gives its own none. So their texts tell them apart. */
const POOLER_ERROR = "08P01";
const LOGIN_FAILURE = /authentication failed|no such user|^SASL|user\b.* not found|EINVALIDUSERINFO|ENOIDENTIFIER/i;
const TLS_FAILURE = /certificate|does not support SSL|SSL (connection is )?required/i;
const SHUT_OUT = /EADDRNOTALLOWED|EBANNED/;

/** The SQLSTATE, if the error came from the server. */
export function sqlStateOf(error: unknown): string | undefined {
  if (!(error instanceof Error)) return undefined;
  if (!("severity" in error && "code" in error)) return sqlStateOf(error.cause);
  // Supavisor calls its own errors internal ones. PostgreSQL's name the routine that raised them.
  return error.code === "XX000" && !Reflect.get(error, "routine") ? POOLER_ERROR : String(error.code);
}

export function translate(error: unknown): LanebusError {
  if (error instanceof LanebusError) return error;
  const message = redact(messageOf(error));
  const state = sqlStateOf(error);
  const said = state ? `PostgreSQL answered "${message}"` : `PostgreSQL could not be used: ${message}`;
  const meaning = (code: ErrorCode, remedy: string): LanebusError =>
    new LanebusError(code, `${said}. ${remedy}`, { cause: error });
  if (!state || state === POOLER_ERROR) {
    if (LOGIN_FAILURE.test(message)) return meaning("ACCESS_DENIED", "Check the user and the password.");
    if (TLS_FAILURE.test(message)) return meaning("ACCESS_DENIED", `Check "tls", and the server's certificate.`);
    if (SHUT_OUT.test(message)) return meaning("ACCESS_DENIED", "Check whom the pooler admits.");
  }
  if (!state) return unavailable(said, error);
  const [, code, remedy] = MEANINGS.find(([pattern]) => pattern.test(state)) ?? [];
  return meaning(code ?? "BROKER_REFUSED", remedy ?? "See the server's log.");
}
