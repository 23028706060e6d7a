import { escapeUnit } from "../support/text.ts";

/** A CloudEvents string may hold no control character, noncharacter or lone surrogate, but users' text may. */

const FORBIDDEN = /[\p{Cc}\p{Cs}\p{Noncharacter_Code_Point}]/gu;

/** The attribute that names, with commas between, the attributes that are escaped. */
export const ESCAPED = "lanebusescaped";

function codeUnits(character: string): string {
  return character.split("").map(escapeUnit).join("");
}

export function isAllowed(text: string): boolean {
  return text.search(FORBIDDEN) < 0;
}

/** For compact JSON, where such a character can only be in a string. Every reader of JSON undoes this. */
export function escapeInJson(json: string): string {
  return json.replace(FORBIDDEN, codeUnits);
}

export function escapeAttribute(text: string): string {
  return text.replaceAll("\\", codeUnits).replace(FORBIDDEN, codeUnits);
}

export function unescapeAttribute(text: string): string {
  return text.replace(/\\u([\da-f]{4})/gi, (_, hex: string) => String.fromCharCode(Number.parseInt(hex, 16)));
}
