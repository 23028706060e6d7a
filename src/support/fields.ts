import { isRecord } from "./options.ts";

type Parse = (text: string) => unknown;

export function parseOrUndefined(text: string, parse: Parse = JSON.parse): unknown {
  try {
    return parse(text);
  } catch {
    return undefined;
  }
}

/** The members of a JSON object. Any other text has none. */
export function fieldsOf(text: string | undefined, parse?: Parse): Record<string, unknown> {
  const fields = text && parseOrUndefined(text, parse);
  return isRecord(fields) ? fields : {};
}
