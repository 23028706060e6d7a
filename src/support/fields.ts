import { isRecord } from "./options.ts";

/** The members of a JSON object. Any other text has none. */
export function fieldsOf(text: string | undefined): Record<string, unknown> {
  if (!text) return {};
  try {
    const fields: unknown = JSON.parse(text);
    return isRecord(fields) ? fields : {};
  } catch {
    return {};
  }
}
