import { type ErrorCode, LanebusError } from "../../../driver.ts";

/** By the start of SQLite's code; the first match counts. Any other is a refusal. */
const MEANINGS: readonly (readonly [RegExp, ErrorCode, string])[] = [
  [/^SQLITE_(FULL|IOERR_SHMSIZE)/, "BROKER_FULL", "Make room on its disk. What was confirmed is kept."],
  [/^SQLITE_(READONLY|CANTOPEN|PERM)/, "ACCESS_DENIED", "This user must be able to write the file and its folder."],
  [/^SQLITE_NOTADB/, "BROKER_REFUSED", "It is left as it was. Choose another path."],
  [/^SQLITE_CORRUPT/, "BROKER_REFUSED", "Restore it from a backup."],
  [/^SQLITE_(BUSY|PROTOCOL)/, "UNAVAILABLE", "Another process has kept it locked for seconds. It may be frozen."],
  [/^SQLITE_(IOERR|NOMEM)/, "UNAVAILABLE", "Check its disk, and any quota."],
];

function codeOf(error: unknown): string {
  return String((error as { code?: unknown } | undefined)?.code);
}

export function isBusy(error: unknown): boolean {
  return codeOf(error).startsWith("SQLITE_BUSY");
}

export function translate(path: string, error: unknown): LanebusError {
  if (error instanceof LanebusError) return error;
  const [, code = "BROKER_REFUSED", remedy = ""] = MEANINGS.find(([pattern]) => pattern.test(codeOf(error))) ?? [];
  const message = `SQLite could not use "${path}": ${(error as Error).message}. ${remedy}`;
  return new LanebusError(code, message.trim(), { cause: error });
}

export function refusedFile(path: string, why: string): LanebusError {
  return new LanebusError("BROKER_REFUSED", `"${path}" ${why}. It is left as it was. Choose another path.`);
}
