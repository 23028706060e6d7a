// Apart from names.ts, whose errors need Node, since the dashboard's page asks these too.

const WORDS = /^[\w:-]+(?:\.[\w:-]+)*$/;

export const MAX_TYPE_LENGTH = 150;

export function isWords(value: unknown, maxLength: number): value is string {
  return typeof value === "string" && value.length <= maxLength && WORDS.test(value);
}

export function isPattern(value: unknown): boolean {
  // A wildcard stands where a word could, so it is checked as one.
  return typeof value === "string" && isWords(value.replace(/(^|[.:])\*$/, "$1x"), MAX_TYPE_LENGTH);
}
