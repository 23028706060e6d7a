import { randomBytes } from "node:crypto";

const prefix = randomBytes(9).toString("base64url");
let count = 0;

/** A short text that no other call, in any process, returns. */
export function newToken(): string {
  return prefix + count++;
}

/** As `newToken`, for a name that may hold only lower-case letters and digits. */
export function newWord(bytes = 8): string {
  return randomBytes(bytes).toString("hex");
}
