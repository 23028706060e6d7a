/** The option `inboxRetention`, which is the same for every store. */
import { durationFrom, either, oneOf, type Rule } from "./options.ts";

export const DEFAULT_INBOX_RETENTION: number = 14 * 86_400_000;
export const anInboxRetention: Rule = either(durationFrom(1), oneOf(Infinity));
