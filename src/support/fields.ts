import { isRecord } from "./options.ts";

export function parseOrUndefined(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** The members of a JSON object. Any other text has none. */
export function fieldsOf(text: string | undefined): Record<string, unknown> {
  const fields = text && parseOrUndefined(text);
  return isRecord(fields) ? fields : {};
}
